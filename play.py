"""Load a trained run of either paper: score it at any size that it supports, draw it, or drive a robot with it.

    python play.py runs/<name> --num-agents 15 --gif fifteen.gif

The last line printed is one JSON object, with a value for each seed under each key of summary.json's `eval`.
"""

import dataclasses
import json
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor

import baselines_offpolicy
import baselines_onpolicy
import draw
import envs
import ia_marl
import informarl
import runlog
import sensing
from runlog import UserError, given

Point = Sequence[float]


@dataclasses.dataclass
class Args:
    """Score a run without exploration, on fresh episodes. A flag that is left out keeps its value from training."""

    run_dir: tyro.conf.Positional[str]
    """the folder of a run"""
    num_agents: int | None = None
    """navigation: agents to test with"""
    num_obstacles: int | None = None
    """navigation: obstacles to test with"""
    random_obstacles: tyro.conf.FlagCreatePairsOff[bool] = False
    """navigation: draw each episode's number of obstacles from 0 to --num-obstacles, which alone fixes it"""
    arena_size: float | None = None
    """navigation: half the arena's width; for the density of 10 agents in the standard one, sqrt(agents / 10)"""
    hide_neighbours: bool = False
    """navigation: let no agent sense anything but its goal"""
    against: tuple[str, ...] = ()
    """tag: cross-play against this run; given two runs, the first's predators and the second's prey"""
    episodes: int = 500
    """episodes for each of the run's seeds"""
    seed: int = 0
    """picks the episodes"""
    gif: str | None = None
    """draw three episodes of the run's first seed into this new file"""
    cuda: bool = True
    """use a GPU if there is one"""
    fast_matmul = False  # no flag: scores are taken at full precision


NAVIGATION_SCRIPTS = ("informarl", "baselines_onpolicy", "baselines_offpolicy")
NAVIGATION_FLAGS = ("num_agents", "num_obstacles", "random_obstacles", "arena_size", "hide_neighbours")


def load_actors(saved: dict[str, Any]) -> list[Any]:
    if saved["script"] == "informarl":
        return informarl.load_actors(saved)
    script: Any = baselines_onpolicy if saved["script"] == "baselines_onpolicy" else baselines_offpolicy
    return informarl.load_actors(saved, script.flags(saved["args"]["algo"], saved["args"]["recipe"]), script.network)


def has_one_size(args: informarl.Args) -> bool:
    """EMP attends to every entity, however many. The other global methods lay them end to end."""
    return args.information == "global" and getattr(args, "algo", "") != "emp"


def score_navigation(args: Args, saved: dict[str, Any]) -> tuple[dict[str, Tensor], list[Any]]:
    if args.against:
        raise UserError(f"--against is for tag, and {args.run_dir} is a navigation run. Leave it out.")
    actors = load_actors(saved)
    trained = actors[0].args
    changes: dict[str, Any] = {name: getattr(args, name) for name in NAVIGATION_FLAGS[:4] if given(args, name)}
    if "num_obstacles" in changes:  # a number that is asked for is that number, unless it is asked to vary
        changes["random_obstacles"] = args.random_obstacles
    if args.hide_neighbours:
        changes["radius"] = 0.0
    world = dataclasses.replace(trained, **changes)
    resized = (world.num_agents, world.num_obstacles) != (trained.num_agents, trained.num_obstacles)
    if (resized and has_one_size(trained)) or (args.hide_neighbours and trained.information == "global"):
        raise UserError(
            f"This policy reads every entity of a world with {trained.num_agents} agents and {trained.num_obstacles} "
            "obstacles, and works in no other. Train one at the new size, or use --information graph, which takes any."
        )
    with runlog.checking_input():
        informarl.make_env(world, 1)
        claims = 256 * world.num_agents * max(4096, world.num_agents) * (world.env_id != "target")
        runlog.require_memory(
            claims + 2e4 * (world.num_agents + world.num_obstacles), "Lower --num-agents or --num-obstacles."
        )
        rows = [informarl.evaluate(actor, world, args.episodes, args.seed) for actor in actors]
    frames: list[Any] = []

    def snapshot(env: envs.Navigation) -> None:
        entities, index, _, sensed = sensing.neighbours(env.scene, world)
        ends = envs.pick(entities, index)[..., 0]  # (N, K, 2)
        edges = torch.stack([env.scene.pos[:, None, :, 0].expand_as(ends), ends], 2)[sensed[..., 0]]
        frames.append(draw.frame(env, radius=world.radius if world.information != "global" else None, edges=edges))

    for k in range(3 if args.gif else 0):
        informarl.evaluate(actors[0], world, 1, args.seed + k, watch=snapshot)
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}, frames


def score_ia_marl(args: Args, saved: dict[str, Any]) -> tuple[dict[str, Tensor], list[Any]]:
    agents = ia_marl.load_agents(args.run_dir, saved)
    team = len(agents.spaces[0])
    for name in NAVIGATION_FLAGS:
        if given(args, name) and not (name == "num_agents" and args.num_agents == team):
            raise UserError(
                f"{runlog.flag(name)} is for navigation runs. This one has a network for each of its {team} agents, "
                "so it works only in the world that it was trained in. Train another for another size."
            )
    if args.gif and agents.args.env_id not in ("speaker_listener", "tag"):
        raise UserError(f"--gif draws this project's scenarios only, not {agents.args.env_id}. Leave it out.")
    with runlog.checking_input():
        opponents = ia_marl.load_opponents(dataclasses.replace(agents.args, against=args.against))
        scores, _ = ia_marl.evaluate(agents, opponents, args.episodes, args.seed)
    frames: list[Any] = []

    def drawing(obs: Tensor) -> Tensor:  # with --against, our predators chase their prey
        frames.append(draw.frame(env))
        actions = agents.act(obs)
        return torch.cat([actions[:-1], opponents[-1].act(obs)[-1:]]) if opponents else actions

    for k in range(3 if args.gif else 0):
        env, play = ia_marl.make_env(agents.args, agents.args.num_seeds)
        with runlog.seeded(args.seed + k):
            play(drawing)
    return scores, frames


def open_run(run_dir: str | Path) -> dict[str, Any]:
    saved = runlog.load_checkpoint(run_dir)
    if (done := runlog.progress(saved)) < (total := saved["args"]["total_timesteps"]):
        print(f"Note: {run_dir} has not finished. Its log ends at step {done:,} of {total:,}.", file=sys.stderr)
    return saved


def score(args: Args) -> dict[str, list[float | None]]:
    runlog.require(args, "episodes num_agents arena_size", "above 0", lambda x: x > 0)
    runlog.require(args, "seed num_obstacles", "0 or more", lambda x: x >= 0)
    gif = None if args.gif is None else Path(args.gif).expanduser()
    if gif is not None and (gif.exists() or not gif.parent.is_dir()):
        raise UserError(f"--gif needs a new file in a folder that exists, and {gif} is not that. Choose another name.")
    saved = open_run(args.run_dir)
    scores, frames = (score_navigation if saved["script"] in NAVIGATION_SCRIPTS else score_ia_marl)(args, saved)
    if gif is not None:
        with gif.open("xb") as file:
            frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=100, loop=0)
    for name, values in scores.items():
        values[saved["diverged"]] = torch.nan
        print(f"{name:<32}{values.nanmean():9.3f}")
    print(json.dumps(runlog.plain(scores)))
    return runlog.plain(scores)


def numbers(name: str, value: Any, *shape: int, limit: float = 2000) -> Tensor:
    """A reading as a float tensor of the given shape, in which -1 stands for any count."""
    try:
        x = torch.as_tensor(value, dtype=torch.float32)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` must hold numbers only, in rows of equal length: {error}") from error
    if shape[0] == -1 and x.numel() == 0:
        x = x.reshape(0, *shape[1:])
    if x.ndim != len(shape) or any(want not in (-1, got) for want, got in zip(shape, x.shape, strict=True)):
        raise ValueError(f"`{name}` must have the shape {shape}, where -1 is any count, not {tuple(x.shape)}.")
    if not (x.abs() < limit).all():  # far from the origin, float32 blurs the 0.01 between a collision and a near miss
        raise ValueError(f"`{name}` holds NaN or reaches {limit}. Leave out what was not sensed, and use a nearby origin.")
    return x


class Robot:
    """One InforMARL agent. Give each robot its own, and call `reset` before each episode: a GRU remembers."""

    moves = envs.MOVES  # the direction of the force for each action

    def __init__(self, actor: informarl.Network) -> None:
        self.actor = actor
        self.reset()

    def reset(self) -> None:
        self.memory: Tensor | None = None

    @torch.no_grad()
    def __call__(
        self,
        position: Point,
        velocity: Point,
        goal: Point | None = None,
        agents: Sequence[Sequence[Point]] = (),
        obstacles: Sequence[Point] = (),
        landmarks: Sequence[Point] = (),
        team_size: int | None = None,
    ) -> int:
        """The action, 0 to 4, from readings whose origin is the arena's centre. Things beyond the radius are ignored.

        In Target, pass `goal`, and each sensed agent as (position, velocity, goal). In the other tasks an agent is
        (position, velocity); `landmarks` are the sensed goals and the nearest one (Coverage), the centre (Formation)
        or the two ends (Line); and `team_size` is the number of agents in all, sensed or not.
        """
        args, task = self.actor.args, self.actor.args.env_id
        me = [numbers("position", position, 2), numbers("velocity", velocity, 2)]
        marks = numbers("landmarks", landmarks, {"formation": 1, "line": 2}.get(task, -1), 2)
        if task == "target":
            me.append(numbers("goal", () if goal is None else goal, 2))
        team = torch.cat([torch.stack(me)[None], numbers("agents", agents, -1, len(me), 2)])
        if task != "target" and (goal is not None or not len(marks) or (team_size or 0) < len(team)):
            raise ValueError(f"A {task} policy takes `landmarks` and `team_size` (at least {len(team)} here), and no `goal`.")
        if task == "target":  # other `landmarks` are goals whose owners are out of range
            marks = torch.cat([team[:, 2], marks])
        things = numbers("obstacles", obstacles, -1, 2)
        everything = args.num_agents, args.num_obstacles, {"formation": 1, "line": 2}.get(task, args.num_agents)
        if has_one_size(args) and (len(team), len(things), len(marks)) != everything:
            raise ValueError(
                "This policy needs all {} agents, itself included, {} obstacles and {} goals.".format(*everything)
            )
        view, moves = sensing.sense(
            envs.Scene(*(x[..., None] for x in (team[:, 0], team[:, 1], marks, things))), args, team_size
        )
        memory = None if self.memory is None else self.memory.repeat(1, len(team), 1)  # only row 0, its own, is used
        action, memory = informarl.act(self.actor, view, memory, explore=False)
        self.memory = None if memory is None else memory[:, :1]
        return int(moves.gather(2, action)[0, 0])


def load_policy(run_dir: str | Path, seed: int = 0) -> Callable[..., Any]:
    """The policy of the run's `seed`-th seed, counted from 0, as a function of one agent's own inputs.

    For InforMARL it is a Robot. For IA-MARL it is `policy(agent, observation)`, where `agent` counts from 0 and the
    observation is flat; it returns the action as a list in [-1, 1], or for a Discrete space its index from 0.
    """
    saved = open_run(run_dir)
    if seed not in range(saved["args"]["num_seeds"]) or seed in saved["diverged"]:
        raise UserError(f"{run_dir} has {saved['args']['num_seeds']} seeds, counted from 0; {saved['diverged']} diverged.")
    if saved["args"].get("static_graph"):
        raise UserError(f"{run_dir} keeps the whole team's first graph, so no robot can run it alone. Train a dynamic GPG.")
    if saved["script"] in NAVIGATION_SCRIPTS:
        return Robot(load_actors(saved)[seed])
    agents = ia_marl.load_agents(str(run_dir), saved)
    obs_sizes, action_sizes, discrete = agents.spaces

    def policy(agent: int, observation: Sequence[float]) -> list[float] | int:
        if agent not in range(len(obs_sizes)):
            raise ValueError(f"`agent` counts from 0 to {len(obs_sizes) - 1}, in the environment's order, not {agent!r}.")
        obs = torch.zeros(len(obs_sizes), max(obs_sizes), agents.args.num_seeds)
        obs[agent, : obs_sizes[agent], seed] = numbers("observation", observation, obs_sizes[agent], limit=torch.inf)
        action = agents.act(obs)[agent, : action_sizes[agent], seed]
        return int(action.argmax()) if discrete[agent] else action.tolist()

    return policy


if __name__ == "__main__":
    runlog.cli(score, Args)
