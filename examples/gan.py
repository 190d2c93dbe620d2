"""A small GAN that learns to draw points on a circle: two parallel networks that step in turn.

    paramserver run --workers 2 --shares even examples/gan.py

The generator's gradient comes back through the discriminator's shares, as it would through any module.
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
    generator, discriminator = paramserver.parallel(network(NOISE, 2)), paramserver.parallel(network(2, 1))
    generator_optimizer = torch.optim.Adam(generator.parameters(), lr=5e-4, betas=(0.5, 0.99))
    discriminator_optimizer = torch.optim.Adam(discriminator.parameters(), lr=5e-3, betas=(0.5, 0.99))

    for _ in range(args.steps):
        fake = generator(torch.randn(POINTS, NOISE))
        real_score, fake_score = discriminator(circle(POINTS)), discriminator(fake.detach())
        discriminator_loss = F.softplus(-real_score).mean() + F.softplus(fake_score).mean()
        discriminator_optimizer.zero_grad()
        discriminator_loss.backward()
        discriminator_optimizer.step()

        generator_loss = F.softplus(-discriminator(fake)).mean()
        generator_optimizer.zero_grad()
        generator_loss.backward()
        generator_optimizer.step()
        paramserver.log(discriminator_loss=discriminator_loss, generator_loss=generator_loss)

    # A generator that has collapsed to one arc is close to the circle too, so look at the spread as well.
    x, y = generator(torch.randn(5000, NOISE)).detach().T
    sectors = torch.atan2(y, x).histc(SECTORS, -pi, pi)
    print(f"Within 0.15 of the circle: {((x.hypot(y) - 1).abs() < 0.15).float().mean():.1%}")
    print(f"Emptiest of {SECTORS} sectors: {sectors.min() / len(x):.1%}")


if __name__ == "__main__":
    main()
