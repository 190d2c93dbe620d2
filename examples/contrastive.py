"""Match the left half of a handwritten digit with its right half, by two encoders and a contrastive loss.

    paramserver run --workers 2 --shares even examples/contrastive.py

Every other sample of the batch is a negative. The loss is computed outside the parallel model, so it sees the whole
batch however that is shared, and `--max-share` bounds the memory of a large batch without losing any negatives.
The digits are by E. Alpaydin and C. Kaynak, under CC BY 4.0.
"""

import argparse

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

import paramserver
from paramserver.demo.train import load_digits

TEMPERATURE = 0.1


class Halves(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.left, self.right = (nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 32)) for _ in range(2))

    def forward(self, images: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        left, right = images.view(-1, 8, 2, 4).unbind(2)
        return F.normalize(self.left(left.flatten(1))), F.normalize(self.right(right.flatten(1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--epochs", type=int, default=40)
    parser.add_argument("--max-share", type=int, help="the most samples that a machine holds activations for")
    args = parser.parse_args()

    torch.manual_seed(0)
    train_set, test_set = load_digits()
    model = paramserver.parallel(Halves(), max_share=args.max_share)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    for _ in range(args.epochs):
        for images, _ in DataLoader(train_set, batch_size=256, shuffle=True):
            left, right = model(images)
            scores, own = left @ right.T / TEMPERATURE, torch.arange(len(images))
            loss = (F.cross_entropy(scores, own) + F.cross_entropy(scores.T, own)) / 2
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            paramserver.log(loss=loss)

    with torch.no_grad():
        left, right = model(test_set.tensors[0])
    found = (left @ right.T).topk(5).indices == torch.arange(len(left))[:, None]
    print(f"Right half among the 5 nearest of {len(left)}: {found.any(1).float().mean():.1%}")


if __name__ == "__main__":
    main()
