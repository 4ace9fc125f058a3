"""Train tag's fixed opponents, and write them to tag_pool/. This command made the ones that the project ships:

    python -m reproduce.make_pool

As in the IA-MARL paper they learn without loss, the predators by MADDPG and the prey by DDPG. Another machine rounds
otherwise and so trains others. Scores against those cannot be set beside ours, so a pool that exists is never replaced.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import torch
from torch import Tensor

import envs
import ia_marl
import runlog

MEMBERS = 5
SEED = 1000  # no run of run_all.sh has it


@dataclass
class Args:
    """Train the pools of fixed opponents that tag_pool/ lacks."""

    sizes: tuple[int, ...] = (3, 4, 5)
    """the numbers of predators"""
    out: Path = Path("runs/pool")
    """where the runs go"""


def trained(out: Path, size: int, critic: Literal["central", "local"]) -> ia_marl.Agents:
    """Both sides of tag after they have learnt together, with the `tuned` recipe."""
    folder = str(out / f"tag{size}_{critic}")
    args = ia_marl.Args(
        env_id="tag",
        recipe="tuned",
        num_predators=size,
        critic=critic,
        pool=False,
        seed=SEED,
        num_seeds=MEMBERS,
        eval_every=100_000,
        run_dir=folder,
        resume=True,
    )
    ia_marl.train(args)
    return ia_marl.load_agents(folder)


def weights_of(agents: ia_marl.Agents) -> dict[str, Tensor]:
    """One seed's deployed actors, as envs.load_pool reads them. The first axis of each tensor is the agent."""
    assert agents.moments is not None
    mean, deviation = (x.view(*agents.obs_used.shape, 1) for x in agents.moments())
    layers = zip(("w1", "b1", "w2", "b2", "w3", "b3"), agents.target_actor.constants, strict=True)
    return {"mean": mean, "deviation": deviation} | dict(layers)


def member(predators: ia_marl.Agents, prey: ia_marl.Agents, k: int) -> dict[str, Tensor]:
    """Seed k's predators from one run, and its prey from another. Half precision halves the file."""
    hunters = weights_of(ia_marl.one_seed(predators, k))
    hunted = weights_of(ia_marl.one_seed(prey, k))
    return {name: torch.cat([hunters[name][: envs.Tag.PREY], hunted[name][envs.Tag.PREY :]]).half() for name in hunters}


def main(args: Args) -> None:
    for size in args.sizes:
        path = envs.pool_file(size)
        if path.exists():
            print(f"{path} exists, and is kept.")
            continue
        predators, prey = trained(args.out, size, "central"), trained(args.out, size, "local")
        path.parent.mkdir(exist_ok=True)
        with runlog.replacing(path, "wb") as file:
            torch.save([member(predators, prey, k) for k in range(MEMBERS)], file)
        print(f"Wrote {path}")


if __name__ == "__main__":
    runlog.cli(main, Args)
