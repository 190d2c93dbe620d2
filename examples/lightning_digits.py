"""Read handwritten digits with an unchanged Lightning Trainer.

    paramserver run --workers 2 --shares even examples/lightning_digits.py

The server needs `pip install lightning`. Workers do not, since only the network inside the LightningModule is parallel.
The digits are by E. Alpaydin and C. Kaynak, under CC BY 4.0.
"""

import argparse

import lightning
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import paramserver
from paramserver.demo.train import load_digits


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.network = paramserver.parallel(nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10)))

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        return F.cross_entropy(self.network(images), labels)

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        self.log("accuracy", (self.network(images).argmax(1) == labels).float().mean(), prog_bar=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.01)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--resume", metavar="CHECKPOINT", help="one that Lightning wrote under runs/lightning")
    args = parser.parse_args()

    torch.manual_seed(0)
    train_set, test_set = load_digits()
    trainer = lightning.Trainer(max_epochs=args.epochs, devices=1, default_root_dir="runs/lightning", logger=False)
    trainer.fit(Classifier(), DataLoader(train_set, 64, shuffle=True), DataLoader(test_set, 120), ckpt_path=args.resume)
    print(f"Test accuracy: {trainer.callback_metrics['accuracy']:.1%}")


if __name__ == "__main__":
    main()
