"""The networks that the benchmarks train. A bare worker is sent these classes, so they refer to nothing else here."""

import torch.nn.functional as F
from torch import Tensor, nn

PIXEL_MEAN, PIXEL_STD = 72.94, 90.02
VOCABULARY, CONTEXT, WIDTH = 2048, 32, 128


def mlp(width: int = 1024) -> nn.Module:
    hidden = [nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *hidden, nn.Linear(width, 10))


def deep(width: int, layers: int = 15) -> nn.Module:
    hidden = [layer for _ in range(layers) for layer in (nn.Linear(width, width), nn.LayerNorm(width))]
    return nn.Sequential(nn.Flatten(), nn.Linear(784, width), *hidden, nn.Linear(width, 10))


class ByIndex(nn.Module):
    """Takes the numbers of images that it holds, so that a batch is a few bytes."""

    def __init__(self, network: nn.Module, pixels: Tensor) -> None:
        super().__init__()
        # No buffer, since DDP would broadcast one at every step.
        self.network, self.pixels = network, pixels

    def forward(self, indices: Tensor) -> Tensor:
        return self.network((self.pixels[indices].float() - PIXEL_MEAN) / PIXEL_STD)


def _normed(inputs: int, outputs: int, size: int, stride: int) -> list[nn.Module]:
    return [nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False), nn.BatchNorm2d(outputs)]


def conv() -> nn.Module:
    layers = [layer for pair in ((1, 16), (16, 32), (32, 128)) for layer in (*_normed(*pair, 3, 2), nn.ReLU())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(128 * 4 * 4, 10))


def mnist_net() -> nn.Module:
    """That of pytorch/examples, less its dropout."""
    features = [nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()]
    return nn.Sequential(*features, nn.Linear(9216, 128), nn.ReLU(), nn.Linear(128, 10))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.body = nn.Sequential(*_normed(inputs, outputs, 3, stride), nn.ReLU(), *_normed(outputs, outputs, 3, 1))
        self.shortcut = nn.Sequential(*(_normed(inputs, outputs, 1, stride) if stride > 1 else []))

    def forward(self, images: Tensor) -> Tensor:
        return F.relu(self.body(images) + self.shortcut(images))


def _resnet(*widths: int) -> nn.Module:
    """With the usual stem for small images: one 3x3 convolution, and no pooling."""
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)]
    return nn.Sequential(*_normed(3, widths[0], 3, 1), nn.ReLU(), *map(Residual, widths[:1] + widths, widths), *head)


def resnet18() -> nn.Module:
    return _resnet(64, 64, 128, 128, 256, 256, 512, 512)


def resnet20() -> nn.Module:
    return _resnet(16, 16, 16, 32, 32, 32, 64, 64, 64)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(CONTEXT, WIDTH)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0.0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.norm = nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        nn.init.normal_(self.tokens.weight, std=0.02)
        nn.init.normal_(self.positions.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens) + self.positions.weight
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=tokens.device)
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        logits: Tensor = self.head(self.norm(hidden))
        return logits
