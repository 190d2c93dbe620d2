"""Fine-tune a pretrained text encoder from Hugging Face to tell what kind of thing a definition describes.

    paramserver run --workers 2 examples/finetune.py

Across machines, start the server, then paste the command that it prints on each of the others:

    paramserver server --min-workers 2 --compress auto examples/finetune.py

Every machine needs `pip install transformers` and the data: Debian's package wordnet-base, or its data.noun in
`--data DIR`. The definitions and their classes are from WordNet 3.0, by the Cognitive Science Laboratory of Princeton
University: https://wordnet.princeton.edu
"""

import argparse
import random
import sys
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    DataCollatorWithPadding,
    get_linear_schedule_with_warmup,
)

import paramserver

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
DATA = Path("/usr/share/wordnet")
# WordNet's numbers for some of its classes of nouns.
CLASSES = {
    5: "animal",
    6: "artifact",
    8: "body",
    13: "food",
    15: "location",
    18: "person",
    20: "plant",
    27: "substance",
}
TOKENS, TEST_SAMPLES = 16, 2000


def definitions(folder: Path) -> list[tuple[str, int]]:
    """Each with its label, as many of one class as of another, in an order that every machine agrees on."""
    if not (path := folder / "data.noun").is_file():
        sys.exit(f"{path} is missing. Install Debian's wordnet-base, or give its folder with --data DIR.")
    texts: dict[int, set[str]] = {number: set() for number in CLASSES}
    for line in path.read_text().splitlines():
        if line[0].isdigit() and (number := int(line[9:11])) in texts:
            texts[number].add(line.partition("| ")[2].partition('; "')[0].strip())
    order, each = random.Random(0), min(map(len, texts.values()))
    pairs = [(text, label) for label, group in enumerate(texts.values()) for text in order.sample(sorted(group), each)]
    order.shuffle(pairs)
    return pairs


def tokenize(tokenizer: Any, pairs: list[tuple[str, int]]) -> Any:
    return [{**tokenizer(text, truncation=True, max_length=TOKENS), "labels": label} for text, label in pairs]


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader[Any], device: str) -> float:
    model.eval()
    hits = [model(**batch.to(device)).logits.argmax(1) == batch["labels"] for batch in loader]
    model.train()
    return torch.cat(hits).double().mean().item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=MODEL, help="a name on the hub, or a folder")
    parser.add_argument("--data", type=Path, default=DATA, metavar="DIR")
    parser.add_argument("--frozen", action="store_true", help="train only the layers on top of the encoder")
    parser.add_argument("--samples", type=int, default=3200, help="train on this many definitions")
    parser.add_argument("--test-samples", type=int, default=TEST_SAMPLES)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--output", type=Path, default=Path("runs/finetuned"), metavar="DIR")
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    pairs = definitions(args.data)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    pad = DataCollatorWithPadding(tokenizer)
    train_set = tokenize(tokenizer, pairs[TEST_SAMPLES:][: args.samples])
    loader = DataLoader(train_set, batch_size=32, shuffle=True, collate_fn=pad)
    model = AutoModelForSequenceClassification.from_pretrained(args.model, id2label=dict(enumerate(CLASSES.values())))
    model.to(device).train()
    if args.frozen:
        for name, parameter in model.base_model.named_parameters():
            parameter.requires_grad_(name.startswith("pooler."))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=5e-3 if args.frozen else 2e-4, fused=True)
    steps = args.epochs * len(loader)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)

    run = paramserver.join(model, optimizer, step_scheduler=schedule, clip_norm=1.0)
    for epoch in run.epochs(args.epochs):
        for batch in run.batches(loader):
            loss = model(**batch.to(device)).loss
            loss.backward()
            run.step(loss)
        if run.is_server:
            print(f"Epoch {epoch + 1}: loss {run.loss:.3f}")

    model.save_pretrained(args.output)
    tokenizer.save_pretrained(args.output)
    test_set = tokenize(tokenizer, pairs[:TEST_SAMPLES][: args.test_samples])
    print(f"Test accuracy: {accuracy(model, DataLoader(test_set, 100, collate_fn=pad), device):.2%}")


if __name__ == "__main__":
    main()
