"""A small GAN that learns to draw points on a circle: two networks, two optimizers, one `run.step`.

    paramserver run --workers 2 examples/gan.py

`backward(inputs=...)` gives each network the gradient of its own loss only, and both are then updated at once.
"""

import argparse
from math import pi

import torch
import torch.nn.functional as F
from torch import nn

import paramserver

NOISE, POINTS, SECTORS = 2, 128, 12


def network(inputs: int, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def circle(count: int) -> torch.Tensor:
    angle = 2 * pi * torch.rand(count)
    return torch.stack([angle.cos(), angle.sin()], 1) + 0.03 * torch.randn(count, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    generator, discriminator = network(NOISE, 2), network(2, 1)
    model = nn.ModuleDict({"generator": generator, "discriminator": discriminator})
    optimizers = [
        torch.optim.Adam(generator.parameters(), lr=5e-4, betas=(0.5, 0.99)),
        torch.optim.Adam(discriminator.parameters(), lr=5e-3, betas=(0.5, 0.99)),
    ]

    run = paramserver.join(model, optimizers)
    for _ in run.steps(args.steps):
        real_score = discriminator(circle(POINTS))
        fake_score = discriminator(generator(torch.randn(POINTS, NOISE)))
        discriminator_loss = F.softplus(-real_score).mean() + F.softplus(fake_score).mean()
        generator_loss = F.softplus(-fake_score).mean()
        discriminator_loss.backward(inputs=list(discriminator.parameters()), retain_graph=True)
        generator_loss.backward(inputs=list(generator.parameters()))
        run.step(discriminator_loss, generator_loss=generator_loss)

    # A generator that has collapsed to one arc is close to the circle too, so look at the spread as well.
    x, y = generator(torch.randn(5000, NOISE)).detach().T
    sectors = torch.atan2(y, x).histc(SECTORS, -pi, pi)
    print(f"Within 0.15 of the circle: {((x.hypot(y) - 1).abs() < 0.15).float().mean():.1%}")
    print(f"Emptiest of {SECTORS} sectors: {sectors.min() / len(x):.1%}")


if __name__ == "__main__":
    main()
