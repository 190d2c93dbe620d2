"""Balance Gymnasium's CartPole with an asynchronous advantage actor-critic (A3C).

    pip install gymnasium
    paramserver run --workers 2 --mode async examples/a3c.py
    paramserver run --workers 2 --mode hogwild examples/a3c.py

There is no dataset, so the loop is `run.steps`. Each worker plays its own games, seeded from `run.seed`.
The server tries the policy after each round, and ends the run once it is good enough.
"""

import argparse

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical

import paramserver

GAMES, MOVES = 32, 16  # One gradient comes from so many moves in each of so many games, played side by side.
DISCOUNT = 0.98
UPDATES_A_ROUND = 100
GOOD_ENOUGH = 495  # The task counts as solved at 475, of at most 500.


def network(outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, outputs))


def choose(actor: nn.Module, states: torch.Tensor) -> torch.Tensor:
    return actor(states).softmax(-1).multinomial(1).squeeze(-1)


class Player:
    """Plays several games at once, and carries them on from one gradient to the next."""

    def __init__(self, games: int, seed: int) -> None:
        self.games = gym.make_vec("CartPole-v1", games)
        self.state = torch.tensor(self.games.reset(seed=seed)[0])
        self.over = torch.zeros(games, dtype=torch.bool)

    def move(self, actions: torch.Tensor) -> torch.Tensor:
        """Return which poles fell. A game that was over ignores its action and starts again."""
        state, _, fell, timed_out, _ = self.games.step(actions.numpy())
        self.state, self.over = torch.tensor(state), torch.tensor(fell | timed_out)
        return torch.tensor(fell)


def actor_critic_loss(model: nn.ModuleDict, player: Player) -> torch.Tensor:
    history = []
    with torch.no_grad():
        for _ in range(MOVES):
            state, playing = player.state, ~player.over
            action = choose(model["actor"], state)
            history.append((state, action, playing, player.move(action)))
        states, actions, playing, fell = (torch.stack(column) for column in zip(*history, strict=True))

        # Each move earns 1 - DISCOUNT, which keeps returns between 0 and 1.
        estimates = model["critic"](torch.cat([states, player.state[None]])).squeeze(-1)
        returns = estimates.clone()
        for t in reversed(range(MOVES)):
            earned = (1 - DISCOUNT) + DISCOUNT * returns[t + 1] * ~fell[t]
            returns[t] = torch.where(playing[t], earned, estimates[t])

    policy = Categorical(logits=model["actor"](states))
    advantage = returns[:-1] - model["critic"](states).squeeze(-1)
    credit = (advantage - advantage.mean()).detach()
    losses = -policy.log_prob(actions) * credit + advantage**2 - 0.0001 * policy.entropy()
    return losses[playing].mean()


@torch.no_grad()
def mean_return(actor: nn.Module, seed: int) -> float:
    """Play 100 games to their end."""
    player = Player(100, seed)
    playing, total = ~player.over, 0
    while playing.any():
        player.move(choose(actor, player.state))
        total += int(playing.sum())
        playing &= ~player.over
    return total / 100


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=40, help=f"at most this many of {UPDATES_A_ROUND} updates")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    torch.manual_seed(args.seed)
    model = nn.ModuleDict({"actor": network(2), "critic": network(1)})
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

    run = paramserver.join(model, optimizer, clip_norm=0.5)
    player = Player(GAMES, run.seed)
    for round_ in run.epochs(args.rounds):
        for _ in run.steps(UPDATES_A_ROUND):
            loss = actor_critic_loss(model, player)
            loss.backward()
            run.step(loss)
        if run.is_server:
            score = mean_return(model["actor"], seed=round_ + 1)
            print(f"After {run.version} updates: {score:.1f}")
            if score >= GOOD_ENOUGH:
                break

    # These games took no part in the decision to stop.
    print(f"Mean return: {mean_return(model['actor'], seed=0):.1f}")


if __name__ == "__main__":
    main()
