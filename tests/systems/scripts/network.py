"""A module of the script's own, which a bare worker does not have."""

from pathlib import Path

from torch import nn


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(6, 256), nn.Tanh(), nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 3))
        self.source = Path("größe", "of", "table.csv")

    def forward(self, x):
        return self.layers(x) * len(self.source.parts) / len(self.source.parts[0])
