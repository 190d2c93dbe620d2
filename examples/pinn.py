"""Solve the heat equation with a physics-informed network, whose loss holds derivatives of its output.

    paramserver run --workers 2 --shares even examples/pinn.py

On the unit square, u_t = k u_xx, with u(x, 0) = sin(pi x) and u(0, t) = u(1, t) = 0. The network never sees the
exact solution, exp(-k pi^2 t) sin(pi x), and is compared with it at the end.

The derivatives are taken inside the parallel function. Outside it, `create_graph` would make the server compute every
share again.
"""

import argparse
from math import pi

import torch
from torch import nn

import paramserver

DIFFUSIVITY = 0.2
POINTS = 128


class Temperature(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))

    def forward(self, x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        """This form meets the initial and boundary conditions whatever the weights are."""
        return torch.sin(pi * x) + t * x * (1 - x) * self.layers(torch.stack([x, t], -1)).squeeze(-1)


def derivative(output: torch.Tensor, variable: torch.Tensor) -> torch.Tensor:
    return torch.autograd.grad(output.sum(), variable, create_graph=True)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=1000)
    args = parser.parse_args()

    torch.manual_seed(0)
    model = Temperature()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.02)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, args.steps)

    @paramserver.parallel
    def residual(x: torch.Tensor, t: torch.Tensor) -> torch.Tensor:
        u = model(x.requires_grad_(), t.requires_grad_())
        return derivative(u, t) - DIFFUSIVITY * derivative(derivative(u, x), x)

    for _ in range(args.steps):
        optimizer.zero_grad()
        loss = residual(torch.rand(POINTS), torch.rand(POINTS)).square().mean()
        loss.backward()
        optimizer.step()
        schedule.step()

    x, t = torch.meshgrid(torch.linspace(0, 1, 101), torch.linspace(0, 1, 101), indexing="ij")
    exact = torch.exp(-DIFFUSIVITY * pi**2 * t) * torch.sin(pi * x)
    print(f"Largest error: {(model(x, t) - exact).abs().max():.5f}")


if __name__ == "__main__":
    main()
