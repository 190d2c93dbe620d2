"""Learn word vectors (skip-gram with negative sampling) in two sparse embeddings, with SparseAdam.

    paramserver run --workers 2 examples/word_vectors.py

A batch touches a small part of each table, and only those rows cross the network, in either direction.
Every machine needs the text: Debian's package fortunes, or any folder of text files as `--data DIR`.
"""

import argparse
import re
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import paramserver

WIDTH, WINDOW, DECOYS = 64, 2, 4


def read_words(folder: Path) -> list[str]:
    # Beside each of its texts, fortunes has a link to it and a binary index.
    paths = [path for path in sorted(folder.glob("*")) if path.is_file() and path.suffix not in (".u8", ".dat")]
    words = [word for path in paths for word in re.findall(r"\w+", path.read_text("utf-8", "replace").lower())]
    if len(words) < 100:
        sys.exit(f"{folder} has too little text. Install Debian's fortunes, or give a folder of text with --data DIR.")
    return words


def neighbours(text: torch.Tensor) -> TensorDataset:
    """Pair each word with each of the next few."""
    gaps = range(1, WINDOW + 1)
    return TensorDataset(torch.cat([text[:-gap] for gap in gaps]), torch.cat([text[gap:] for gap in gaps]))


class SkipGram(nn.Module):
    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary_size, WIDTH, sparse=True)
        self.contexts = nn.Embedding(vocabulary_size, WIDTH, sparse=True)
        nn.init.normal_(self.words.weight, std=0.1)
        nn.init.normal_(self.contexts.weight, std=0.1)

    def forward(self, words: torch.Tensor, candidates: torch.Tensor) -> torch.Tensor:
        return (self.words(words)[:, None] * self.contexts(candidates)).sum(-1)


def among_decoys(contexts: torch.Tensor, text: torch.Tensor) -> torch.Tensor:
    """Put each true neighbour first in a row of words drawn from the text, so that being common is no clue."""
    return torch.cat([contexts[:, None], text[torch.randint(len(text), (len(contexts), DECOYS))]], 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/games/fortunes"), metavar="DIR")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--limit", type=int, help="at most this many batches an epoch")
    args = parser.parse_args()

    torch.manual_seed(0)
    all_words = read_words(args.data)
    vocabulary = {word: row for row, word in enumerate(dict.fromkeys(all_words))}
    text = torch.tensor([vocabulary[word] for word in all_words])
    train_text, test_text = text.tensor_split([len(text) * 19 // 20])
    loader = DataLoader(neighbours(train_text), batch_size=1024, shuffle=True)
    model = SkipGram(len(vocabulary))
    optimizer = torch.optim.SparseAdam(model.parameters(), lr=0.01)

    run = paramserver.join(model, optimizer)
    for epoch in run.epochs(args.epochs):
        for words, contexts in run.batches(loader, limit=args.limit):
            scores = model(words, among_decoys(contexts, train_text))
            loss = F.cross_entropy(scores, torch.zeros_like(words))
            loss.backward()
            run.step(loss)
        if run.is_server:
            print(f"Epoch {epoch + 1}: loss {run.loss:.3f}, with two tables of {len(vocabulary):,} rows")

    words, contexts = neighbours(test_text).tensors
    scores = model(words, among_decoys(contexts, test_text))
    beaten = (scores[:, :1] > scores[:, 1:]).float().mean()
    print(f"Decoys beaten in unseen text: {beaten:.1%} (chance: 50%)")


if __name__ == "__main__":
    main()
