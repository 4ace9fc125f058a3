"""Compare the imputers outside of training, on the same lossy episodes. `python imputers.py` runs this."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import envs
import gain
import ia_marl
import imputers
import runlog

# What each variant changes in the default recipe's GAIN. They are tried at the rate of --focus alone.
GAIN_VARIANTS: dict[str, dict[str, Any]] = {
    "gain, as in the paper": {"hiding": 0.0},
    "gain, window 2": {"window": 2},
    "gain, window 4": {"window": 4},
    "gain, no adversary": {"adversarial": False},
}


@dataclass
class Args:
    """Train every imputer on the same lossy episodes, and print its error on episodes that it has not seen."""

    env_id: tuple[Literal["speaker_listener", "tag"], ...] = ("speaker_listener", "tag")
    """scenarios, played by a script"""
    run_dir: str | None = None
    """a run of ia_marl.py, whose scenario and first seed's policy replace --env-id and the script"""
    exploration_noise: float | None = None
    """standard deviation of the noise on the actions (default: the run's, or ia_marl.py's default)"""
    p_missing: tuple[float, ...] = (0.2, 0.4, 0.6, 0.7)
    """rates of independent loss"""
    focus: float = 0.4
    """the rate of the bursts, of GAIN's variants and of the picture; it is added to --p-missing"""
    burst_length: tuple[float, ...] = (5,)
    """mean lengths of the bursts; give no value to skip them"""
    variants: bool = True
    """add GAIN as in the paper, without its adversarial term, and with windows of 2 and 4"""
    train_episodes: int = 4000
    """episodes that each imputer learns from, once each"""
    eval_episodes: int = 500
    """further episodes, on which it is scored"""
    figure: Path = Path("imputation.png")
    """where the picture of the first scored episode goes"""
    seed: int = 1
    """seed of the episodes, the losses and the imputers"""
    cuda: bool = False
    """use a GPU if there is one"""
    fast_matmul: bool = False
    """round the inputs of matrix products to bfloat16 or TF32"""


def script(world: envs.Team) -> Annotated[Tensor, "N A B"]:
    """Sensible actions, so that the episodes look like those of a trained team."""
    if isinstance(world, envs.Tag):  # predators head for the prey; it shuns whatever is near, and the edge
        actions = F.normalize(world.offset[:, world.PREY], dim=1)
        repulsion = (world.offset[world.PREY] / world.distance[world.PREY, :, None] ** 3).sum(0)
        actions[world.PREY] = -0.3 * repulsion - 4 * world.pos[world.PREY] ** 3
        return actions
    assert isinstance(world, envs.SpeakerListener)  # the speaker names the goal, and the listener drives there
    actions = world.script(told=True)
    actions[0] = (world.speaker_obs[0, : world.colours] - 0.4).sign()
    return actions


def record(settings: ia_marl.Args, agents: ia_marl.Agents | None, count: int) -> tuple[envs.Team, envs.Episodes]:
    """The world and `count` episodes with exploration, played by the first seed of `agents` or, if None, by the script."""
    world, play = ia_marl.make_env(settings, count)

    def policy(obs: Annotated[Tensor, "N O B"]) -> Annotated[Tensor, "N A B"]:
        if agents is not None:
            return agents.act(obs.repeat(1, 1, agents.args.num_seeds), explore=True)[..., :count]
        actions = script(world).clamp(-1, 1)
        return (actions + settings.exploration_noise * torch.randn_like(actions)).clamp(-1, 1)

    return world, play(policy)


def make(name: str, groups: Tensor) -> gain.Imputer:
    if name in GAIN_VARIANTS:
        options: dict[str, Any] = {"hiding": gain.HIDING} | GAIN_VARIANTS[name]
        return gain.GAIN(1, groups, **options)
    return imputers.make(name, 1, groups, hiding=gain.HIDING)


def draw(path: Path, title: str, records: envs.Records, table: Tensor, truth: Tensor, filled: dict[str, Tensor]) -> None:
    """The last agent's first observed number, first action and reward over one episode. Tensors are (T + 1, C)."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), layout="constrained")
    panels = figure.subplots(3, sharex=True)
    of_last_agent = records.owner == records.agents - 1
    for panel, part in zip(panels, envs.PARTS, strict=True):
        column = int((records.is_part[part] & of_last_agent).nonzero()[0])
        lost = table[:-1, column].isnan().nonzero().flatten()
        panel.plot(truth[:-1, column].tolist(), color="0.6", label="truth")
        panel.plot(table[:-1, column].tolist(), "ko", markersize=4, label="arrived")
        for name, colour, marker in ("gain", "#E69F00", "s"), ("interpolate", "#56B4E9", "^"), ("residual", "#0072B2", "x"):
            panel.plot(lost.tolist(), filled[name][lost, column].tolist(), marker, color=colour, label=name)
        panel.set_ylabel(part if part == "reward" else f"{part}[0]")
    panels[-1].set_xlabel("step")
    panels[0].set_title(title)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(path, dpi=90)


def check(args: Args) -> None:
    runlog.require(args, "train_episodes eval_episodes", "above 0", lambda x: x > 0)
    runlog.require(args, "seed exploration_noise", "0 or more", lambda x: x >= 0)
    if not all(0 < p < 1 for p in (*args.p_missing, args.focus)):
        raise runlog.UserError("--p-missing and --focus are probabilities above 0 and below 1. For 20% loss, pass 0.2.")
    if args.figure.suffix not in (".png", ".pdf", ".svg") or not args.figure.parent.is_dir():
        raise runlog.UserError(f"Cannot draw to {args.figure}. Give --figure a .png, .pdf or .svg file in an existing folder.")
    for burst in args.burst_length:
        envs.Link([args.focus], burst)


def compare_in(settings: ia_marl.Args, agents: ia_marl.Agents | None, args: Args, with_figure: bool) -> None:
    """Print one scenario's table: a row for each imputer, and a column for each link."""
    links: dict[str, tuple[float, float | None]] = {f"p = {p:g}": (p, None) for p in sorted({*args.p_missing, args.focus})}
    links |= {f"p = {args.focus:g}, bursts of {burst:g}": (args.focus, burst) for burst in args.burst_length}
    names = [*imputers.NAMES, *GAIN_VARIANTS] if args.variants else list(imputers.NAMES)
    cells = {name: dict.fromkeys(links, "") for name in names}

    runlog.set_seed(args.seed)
    world, episodes = record(settings, agents, args.train_episodes + args.eval_episodes)
    records = envs.Records(world.obs_sizes, world.action_sizes)
    truth = records.pack(episodes.obs, episodes.actions, episodes.rewards)[None]  # (1 seed, E, T + 1, C)
    exists = records.exists(episodes.acted)[None]
    scored = slice(args.train_episodes, None)

    for title, (p, burst) in links.items():
        runlog.set_seed(args.seed)  # a cell does not depend on which others were asked for
        link = envs.Link([p] * len(world.names), burst)
        table = records.lose(truth, exists, link.arrivals(episodes.acted), link)
        in_focus = (p, burst) == (args.focus, None)
        filled = {}
        for name in names if in_focus else imputers.NAMES:
            runlog.set_seed(args.seed)
            imputer = make(name, records.owner)
            for start in range(0, args.train_episodes, 20):
                rollout = slice(start, min(start + 20, args.train_episodes))
                imputer.learn(table[:, rollout], exists[:, rollout])
            completed = imputer.fill(table[:, scored], exists[:, scored])
            errors = records.errors(truth[:, scored], table[:, scored], completed)
            cells[name][title] = " / ".join(f"{errors[f'imputation_rmse_{part}'].item():.3f}" for part in envs.PARTS)
            filled[name] = completed[0, 0]
        if in_focus and with_figure:
            heading = f"{world.names[-1]} in {settings.env_id}, {title}, in the environment's units"
            draw(args.figure, heading, records, table[0, args.train_episodes], truth[0, args.train_episodes], filled)

    print(f"\n{settings.env_id}: RMSE of lost observations / actions / rewards, in the environment's units\n")
    print("| Imputer | " + " | ".join(links) + " |")
    print("|---" * (1 + len(links)) + "|")
    for name, row in cells.items():
        print(f"| {name} | " + " | ".join(row.values()) + " |", flush=True)


@runlog.entry_point
def compare(args: Args) -> None:
    """Print one Markdown table for each scenario, and draw the first."""
    check(args)
    agents = ia_marl.load_agents(args.run_dir) if args.run_dir else None
    scenarios = [agents.args] if agents else [ia_marl.Args(env_id=name) for name in args.env_id]
    for k, settings in enumerate(scenarios):
        if args.exploration_noise is not None:
            settings.exploration_noise = args.exploration_noise
        compare_in(settings, agents, args, with_figure=k == 0)


if __name__ == "__main__":
    runlog.cli(compare, Args)
