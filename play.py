"""Load a trained run of either paper: score it at any size that it supports, draw it, or drive a robot with it.

    python play.py runs/<name> --num-agents 15 --gif fifteen.gif

The last line printed is one JSON object, with a value for each seed under each key of summary.json's `eval`.
A training script is imported only when a run needs it, so this file also works beside an edited copy of one of them.
"""

import copy
import dataclasses
import importlib
import json
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
import tyro
from torch import Tensor, nn

import envs
import runlog
from runlog import UserError, given

if TYPE_CHECKING:
    from PIL.Image import Image

    import ia_marl
    import informarl
    import zoo_graph

Point = Sequence[float]
Scores = dict[str, Tensor]


@dataclasses.dataclass
class Args:
    """Score a run without exploration. A flag that is left out keeps its value from training."""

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
    env_kwargs: str | None = None
    """informarl.py on a PettingZoo module: a JSON object of options that replace those of training, such as '{"N": 6}'"""
    hide_neighbours: bool = False
    """navigation: let no agent sense anything but its goal"""
    against: tuple[str, ...] = ()
    """tag: play against this run, not the opponents of training; given two, the first's predators and the second's prey"""
    pool: tyro.conf.FlagCreatePairsOff[bool] = False
    """tag: play against the project's pool of opponents, also if the run was scored otherwise"""
    episodes: int = 500
    """episodes for each of the run's seeds"""
    seed: int = envs.TEST_SEED
    """picks the episodes; the default gives the test of a run's summary.json"""
    gif: str | None = None
    """draw three episodes of the run's first seed into this new file"""
    cuda: bool = True
    """use a GPU if there is one"""
    fast_matmul = False  # no flag: scores are taken at full precision


NAVIGATION_SCRIPTS = ("informarl", "baselines_onpolicy", "baselines_offpolicy")
SIZE_FLAGS = ("num_agents", "num_obstacles", "random_obstacles", "arena_size")
FILMED_EPISODES = 3


def open_run(run_dir: str | Path) -> dict[str, Any]:
    saved = runlog.load_checkpoint(run_dir)
    done = runlog.progress(saved)
    total = saved["args"]["total_timesteps"]
    if done < total:
        print(f"Note: {run_dir} has not finished. Its log ends at step {done:,} of {total:,}.", file=sys.stderr)
    return saved


def load_actors(saved: dict[str, Any], run_dir: str | Path) -> tuple[informarl.Args, list[nn.Module]]:
    """The flags of a navigation run and each seed's actor, as built by the one of our scripts that trained it."""
    assert saved["script"] in NAVIGATION_SCRIPTS  # a run folder never chooses other code to run
    return importlib.import_module(saved["script"]).load_actors(saved, str(run_dir))


def has_one_size(trained: informarl.Args) -> bool:
    """EMP attends to every entity, however many. The other global methods lay them end to end."""
    return trained.information == "global" and getattr(trained, "algo", "") != "emp"


def settings_to_test(args: Args, trained: informarl.Args) -> informarl.Args:
    """The flags of training, with the changes that were asked for."""
    if trained.env_id not in envs.TASKS:
        return options_to_test(args, trained)
    if args.env_kwargs is not None:
        raise UserError(f"--env-kwargs is for PettingZoo modules. For {trained.env_id}, use flags such as --num-agents.")
    changes = {name: getattr(args, name) for name in SIZE_FLAGS if given(args, name)}
    if "num_obstacles" in changes:  # a number that is asked for is that number, unless it is asked to vary
        changes["random_obstacles"] = args.random_obstacles
    if args.hide_neighbours:
        changes["radius"] = 0.0
    tested = copy.copy(trained)  # dataclasses.replace would drop a variant's own flags
    vars(tested).update(changes)

    resized = tested.num_agents != trained.num_agents or tested.num_obstacles != trained.num_obstacles
    if (resized and has_one_size(trained)) or (args.hide_neighbours and trained.information == "global"):
        raise UserError(
            f"This policy reads every entity of a world with {trained.num_agents} agents and {trained.num_obstacles} "
            "obstacles, and works in no other. Train one at the new size, or use --information graph, which takes any."
        )
    return tested


def options_to_test(args: Args, trained: informarl.Args) -> informarl.Args:
    """The same for an outside world, which takes its sizes from --env-kwargs."""
    import informarl
    import zoo

    for name in *SIZE_FLAGS, "hide_neighbours":
        if given(args, name):
            raise UserError(f"{runlog.flag(name)} is for our tasks. Set the options of {trained.env_id} with --env-kwargs.")
    tested = copy.copy(trained)
    tested.env_kwargs = json.dumps(zoo.parse_options(trained.env_kwargs) | zoo.parse_options(args.env_kwargs or "{}"))

    def sizes(settings: informarl.Args) -> str:
        world = informarl.example_world(settings)
        view = world.observe()
        slots = f"{len(view.nodes)} slots, " if has_one_size(settings) else ""
        features = view.nodes.shape[-1] - informarl.NUM_TYPES
        return f"{slots}{view.own.shape[-1]} own features, {features} for each neighbour and {world.num_actions} actions"

    if sizes(tested) != sizes(trained):
        raise UserError(f"This policy needs {sizes(trained)}. With these --env-kwargs there are {sizes(tested)}.")
    return tested


def score_navigation(args: Args, saved: dict[str, Any]) -> tuple[Scores, list[Image]]:
    import informarl
    import sensing

    if args.against or args.pool:
        raise UserError(f"--against and --pool are for tag, and {args.run_dir} is a navigation run. Leave them out.")
    trained, actors = load_actors(saved, args.run_dir)
    tested = settings_to_test(args, trained)

    with runlog.checking_input():
        informarl.make_world(tested, 1)  # it refuses a size that does not fit the arena
        # The largest tensor holds the offsets that each body looks at. Where goals have no owner, an agent looks at
        # the offset from each teammate that it senses to every place.
        bodies = max(tested.num_agents + tested.num_obstacles, informarl.AGENTS_AT_ONCE)
        offsets = envs.CANDIDATES if tested.env_id == "target" else sensing.TEAM_REACH * tested.num_agents
        runlog.require_memory(4 * bodies * offsets * 2, "Lower --num-agents or --num-obstacles.")
        scores = informarl.evaluate_seeds(tested, actors, args.episodes, args.seed)
        film = film_navigation if tested.env_id in envs.TASKS else film_graph_world
        frames = film(actors[0], tested, args.seed) if args.gif else []
    return scores, frames


@torch.no_grad()
def film_navigation(actor: nn.Module, tested: informarl.Args, seed: int) -> list[Image]:
    """A picture of each step, with the agents' sensing radii and edges."""
    import draw
    import informarl
    import sensing

    world = informarl.make_world(tested, 1)
    if not isinstance(world, sensing.NavigationWorld):
        raise UserError("--gif draws this project's navigation tasks only. Leave it out.")
    radius = None if tested.information == "global" else tested.radius

    frames = []
    for episode in range(FILMED_EPISODES):
        with runlog.seeded(seed + episode):
            world.draw()
        world.reset()
        memory = None
        for _ in range(envs.EPISODE_LENGTH):
            action, memory = informarl.act(actor, world.observe(), memory, explore=False)
            world.step(action)

            edges = sensing.neighbours(world.env.scene, tested)
            starts = world.env.scene.pos[:, None].expand_as(edges.offset)  # (N, K, 2, 1)
            segments = torch.stack([starts, starts + edges.offset], 2)[..., 0]  # (N, K, 2 ends, 2)
            frames.append(draw.frame(world.env, radius=radius, edges=segments[edges.sensed[..., 0]]))
    return frames


@torch.no_grad()
def film_graph_world(actor: nn.Module, tested: informarl.Args, seed: int) -> list[Image]:
    """The environment's own picture of each step."""
    from PIL.Image import fromarray

    import informarl
    import zoo
    import zoo_graph

    one_copy = tested.num_envs == 1
    options = zoo.filming_options(tested.env_id, zoo.parse_options(tested.env_kwargs), one_copy)
    world = zoo_graph.GraphWorld(tested.env_id, options, 1, tested.information, one_copy=True)
    policy = world.flat_policy(partial(informarl.act, actor, explore=False))
    with runlog.seeded(seed):
        return [fromarray(picture) for picture in zoo.film(world.bridge, policy, FILMED_EPISODES, one_copy)]


def score_ia_marl(args: Args, saved: dict[str, Any]) -> tuple[Scores, list[Image]]:
    import ia_marl

    agents = ia_marl.load_agents(args.run_dir, saved)
    team = len(agents.obs_sizes)
    for name in *SIZE_FLAGS, "hide_neighbours", "env_kwargs":
        as_trained = name == "num_agents" and args.num_agents == team
        if given(args, name) and not as_trained:
            raise UserError(
                f"{runlog.flag(name)} is for InforMARL's runs. This one has a network for each of its {team} agents, "
                "so it works only in the world that it was trained in. Train another for another size."
            )

    with runlog.checking_input():
        runlog.check_probe(saved, partial(ia_marl.probe_world, agents.args), args.run_dir)
        if args.pool:
            if args.against or agents.args.env_id != "tag":
                raise UserError("--pool is for a run of tag, and takes the place of --against. Leave it out.")
            agents.args.pool = True
            opponents = []
        elif args.against:
            opponents = ia_marl.load_opponents(dataclasses.replace(agents.args, against=args.against))
        else:
            opponents = ia_marl.own_opponents(args.run_dir, saved)
        if agents.args.env_id == "tag" and not opponents and not agents.args.pool:
            print("Note: each side of this run is scored against the other. --pool has fixed opponents.", file=sys.stderr)
        scores, _ = ia_marl.evaluate(agents, opponents, args.episodes, args.seed, with_yardsticks=False)
        with torch.device("cpu"):
            frames = film_ia_marl(ia_marl.one_seed(agents, 0), opponents, args.seed) if args.gif else []
    return scores, frames


def film_ia_marl(agents: ia_marl.Agents, opponents: list[ia_marl.Agents], seed: int) -> list[Image]:
    """A picture of each step of one seed's agents: ours for our scenarios, and its own for a PettingZoo environment."""
    from PIL.Image import fromarray

    import draw
    import ia_marl

    trained = agents.args
    env, play = ia_marl.make_env(trained, 1)
    if isinstance(env, envs.Outside):
        import zoo

        one_copy = trained.num_envs == 1
        options = zoo.filming_options(trained.env_id, zoo.parse_options(trained.env_kwargs), one_copy)
        bridge = zoo.Bridge(trained.env_id, options, batch=1, one_copy=True)
        with runlog.seeded(seed):
            pictures = zoo.film(bridge, agents.act, FILMED_EPISODES, one_copy)
        return [fromarray(picture) for picture in pictures]
    if not isinstance(env, envs.SpeakerListener | envs.Tag):
        raise UserError(f"--gif does not know how to draw {trained.env_id}. Leave it out, or add it to draw.py.")
    fixed = ia_marl.fixed_policies(trained, opponents, 0)
    policy = envs.sides(agents.act, fixed[0]) if fixed else agents.act  # in tag our predators chase a fixed prey
    frames = []

    def draw_and_act(obs: Tensor) -> Tensor:
        frames.append(draw.frame(env))
        return policy(obs)

    for episode in range(FILMED_EPISODES):
        with runlog.seeded(seed + episode):
            play(draw_and_act)
    return frames


@runlog.entry_point
def score(args: Args) -> dict[str, list[float | None]]:
    """Print the run's scores, and return each with a value for every seed."""
    runlog.require(args, "episodes num_agents arena_size", "above 0", lambda x: x > 0)
    runlog.require(args, "seed num_obstacles", "0 or more", lambda x: x >= 0)
    gif = None if args.gif is None else Path(args.gif).expanduser()
    if gif is not None and (gif.exists() or not gif.parent.is_dir()):
        raise UserError(f"--gif needs a new file in a folder that exists, and {gif} is not that. Choose another name.")

    saved = open_run(args.run_dir)
    if saved["script"] in NAVIGATION_SCRIPTS:
        scores, frames = score_navigation(args, saved)
    else:
        scores, frames = score_ia_marl(args, saved)

    if gif is not None:
        with gif.open("xb") as file:
            frames[0].save(file, "GIF", save_all=True, append_images=frames[1:], duration=100, loop=0)
    for name, values in scores.items():
        for seed in saved["diverged"]:
            values[seed] = torch.nan
        print(f"{name:<32}{values.nanmean():9.3f}")
    result = runlog.plain(scores)
    print(json.dumps(result))
    return result


def numbers(name: str, value: object, *shape: int, limit: float = 2000) -> Tensor:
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

    def __init__(self, args: informarl.Args, actor: nn.Module) -> None:
        self.args = args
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
        import informarl
        import sensing

        args = self.args
        task = args.env_id

        # 1. Check the readings. The robot itself becomes agent 0 of the team.
        me = [numbers("position", position, 2), numbers("velocity", velocity, 2)]
        if task == "target":
            me.append(numbers("goal", () if goal is None else goal, 2))
        others = numbers("agents", agents, -1, len(me), 2)
        team = torch.cat([torch.stack(me)[None], others])
        positions, velocities, *goals = team.unbind(1)
        things = numbers("obstacles", obstacles, -1, 2)

        all_marks = sensing.count_landmarks(args)
        marks = numbers("landmarks", landmarks, all_marks if task in ("formation", "line") else -1, 2)
        if task == "target":  # any `landmarks` are goals whose owners are out of range
            marks = torch.cat([*goals, marks])
        elif goal is not None or len(marks) == 0 or team_size is None or team_size < len(team):
            raise ValueError(f"A {task} policy takes `landmarks` and `team_size` (at least {len(team)} here), and no `goal`.")

        complete = len(team) == args.num_agents and len(things) == args.num_obstacles and len(marks) == all_marks
        if has_one_size(args) and not complete:
            raise ValueError(
                f"This policy needs all {args.num_agents} agents, itself included, {args.num_obstacles} obstacles "
                f"and {all_marks} goals."
            )

        # 2. Sense and act as in a simulated world that holds these things alone.
        scene = envs.Scene(positions[..., None], velocities[..., None], marks[..., None], things[..., None])
        view, moves = sensing.sense(scene, args, team_size)
        memory = self.memory
        if memory is not None:
            memory = memory.repeat(1, len(team), 1)  # the network wants a row for each agent, but only row 0 is used
        action, memory = informarl.act(self.actor, view, memory, explore=False)
        if memory is not None:
            self.memory = memory[:, :1]
        return int(moves.gather(2, action)[0, 0])


class GraphAgent:
    """One InforMARL agent of a PettingZoo environment. Give each agent its own, and call `reset` before each episode."""

    def __init__(self, world: zoo_graph.GraphWorld, actor: nn.Module) -> None:
        self.world = world
        self.actor = actor
        self.reset()

    def reset(self) -> None:
        self.memory: Tensor | None = None

    @torch.no_grad()
    def __call__(self, observation: Mapping[str, Any]) -> int:
        """The action, given `own`, `neighbours` and `sensed` as the environment gives them, with any number of slots."""
        import informarl
        import zoo_graph

        bridge = self.world.bridge
        flat = torch.as_tensor(zoo_graph.flatten(observation, bridge.own_size, bridge.node_size))
        if not flat.isfinite().all():
            raise ValueError("The observation holds NaN or infinity. Only a slot that is not `sensed` may.")
        action, self.memory = informarl.act(self.actor, self.world.as_view(flat[None, None]), self.memory, explore=False)
        return bridge.first_action + int(action)


def load_policy(run_dir: str | Path, seed: int = 0) -> Callable[..., Any]:
    """The policy of the run's `seed`-th seed, counted from 0, as a function of one agent's own inputs.

    For InforMARL it is a Robot or, in an outside world, a GraphAgent.
    For IA-MARL it is `policy(agent, observation)`, where `agent` counts from 0 and the
    observation is flat; it returns the action as a list in [-1, 1]. For a Discrete space it returns the index from 0,
    and for a MultiDiscrete one a list of them.
    """
    saved = open_run(run_dir)
    num_seeds = saved["args"]["num_seeds"]
    if seed not in range(num_seeds) or seed in saved["diverged"]:
        raise UserError(f"{run_dir} has {num_seeds} seeds, counted from 0; {saved['diverged']} diverged.")

    if saved["script"] in NAVIGATION_SCRIPTS:
        if saved["args"].get("static_graph"):
            raise UserError(
                f"{run_dir} keeps the whole team's first graph, so no robot can run it alone. Train a dynamic GPG."
            )
        args, actors = load_actors(saved, run_dir)
        if args.env_id in envs.TASKS:
            return Robot(args, actors[seed])
        import informarl

        with runlog.seeded(0):
            return GraphAgent(cast("zoo_graph.GraphWorld", informarl.example_world(args)), actors[seed])

    import ia_marl

    agents = ia_marl.load_agents(str(run_dir), saved)
    obs_sizes = agents.obs_sizes

    def policy(agent: int, observation: Sequence[float]) -> list[float] | list[int] | int:
        if agent not in range(len(obs_sizes)):
            raise ValueError(f"`agent` counts from 0 to {len(obs_sizes) - 1}, in the environment's order, not {agent!r}.")
        # All agents of all seeds act at once, so the other places stay zero.
        size = obs_sizes[agent]
        obs = torch.zeros(len(obs_sizes), max(obs_sizes), num_seeds)
        obs[agent, :size, seed] = numbers("observation", observation, size, limit=torch.inf)
        action = agents.act(obs)[agent, : agents.action_sizes[agent], seed]
        choices = agents.discrete[agent]
        if isinstance(choices, list):
            return [int(one_hot.argmax()) for one_hot in action.split(choices)]
        return int(action.argmax()) if choices else action.tolist()

    return policy


def main() -> None:
    """A variant scores its own runs by calling this once it has made its changes (docs/extending.md)."""
    runlog.cli(score, Args)


if __name__ == "__main__":
    main()
