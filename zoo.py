"""PettingZoo in both directions (docs/pettingzoo.md).

    Bridge          their ParallelEnv, played as the batches of whole episodes that ia_marl.py learns from
                    (zoo_graph.py builds on it for informarl.py)
    parallel_env    our six scenarios, as a ParallelEnv for their code
    LoseRecords     our loss of records, around any ParallelEnv

Shapes: B episodes, T steps, N agents; O and A are the largest observation and action.
"""

import copy
import importlib
import inspect
import json
import os
import random
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import conversions, wrappers

import envs
from envs import UserError

COPIES = 64  # a larger batch is played in waves, since one copy of an environment can take megabytes
LONGEST_EPISODE = 1000  # for an environment that states no max_cycles
REACH = 10.0  # how far an action goes towards an infinite bound
NEIGHBOUR_SIZE = 9  # of an exported graph: relative velocity, position and goal, and a one-hot type
STEP_PARTS = ["observations", "rewards", "terminations", "truncations", "infos"]

Step = tuple[dict[Any, Any], dict[Any, float], dict[Any, bool], dict[Any, bool], dict[Any, dict[str, Any]]]


def is_run_folder(folder: Path) -> bool:
    return (folder / "args.json").is_file() and any((folder / name).is_file() for name in ("checkpoint.pt", "policy.pt"))


def find(env_id: str) -> Callable[..., Any]:
    """The parallel_env() of the module named `env_id`."""
    hint = (
        f"Give speaker_listener, tag (both for ia_marl.py), {', '.join(envs.TASKS)} (for informarl.py), "
        "or a module with a PettingZoo parallel_env(), such as mpe2.simple_spread_v4."
    )
    if env_id in envs.TASKS:
        raise UserError(f"--env-id {env_id} is a task of informarl.py. {hint}")
    if env_id in ("speaker_listener", "tag"):
        raise UserError(f"--env-id {env_id} is a scenario of ia_marl.py. {hint}")
    if not all(part.isidentifier() for part in env_id.split(".")):
        raise UserError(f"--env-id '{env_id}' is not the name of a module. {hint}")
    # A stored run names its environment. That name must not lead to code that came with the run.
    folder = Path.cwd()
    for part in env_id.split("."):
        if is_run_folder(folder) and ((folder / part).exists() or (folder / f"{part}.py").exists()):
            raise UserError(f"The module {env_id} lies in a run folder, and code there is never run. Move it out.")
        folder = folder / part
    # Python looks beside the script, not in the folder where the command was typed.
    if os.getcwd() not in sys.path and not is_run_folder(Path.cwd()):
        sys.path.append(os.getcwd())
    try:
        module = importlib.import_module(env_id)
    except ImportError as error:
        raise UserError(f"Cannot import --env-id {env_id}: {str(error).rstrip('.')}. {hint}") from error
    if not callable(getattr(module, "parallel_env", None)):
        raise UserError(f"The module {env_id} has no parallel_env(). {hint}")
    return module.parallel_env


def parse_options(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise UserError(f"""--env-kwargs takes a JSON object, such as '{{"N": 4}}', not {text}.""")
    return options


def unchecked(env: Any) -> Any:
    """Take off PettingZoo's checks of call order and action bounds, which Bridge meets by construction.

    They change no number, and they take over a third of the time of a step in mpe2's speaker-listener.
    """
    checks = wrappers.OrderEnforcingWrapper, wrappers.AssertOutOfBoundsWrapper, wrappers.ClipOutOfBoundsWrapper
    while type(env) is conversions.aec_to_parallel_wrapper and type(env.aec_env) in checks:
        env.aec_env = env.aec_env.env
    return env


def readable(space: Any) -> bool:
    """Whether an observation flattens to a fixed number of numbers that mean something to a network."""
    if isinstance(space, spaces.Dict):
        return "action_mask" not in space.spaces and all(map(readable, space.spaces.values()))
    if isinstance(space, spaces.Tuple):
        return all(map(readable, space.spaces))
    return isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary)


def decoder(space: Any) -> Callable[[Annotated[np.ndarray, "B A"]], list[Any]]:
    """From the policy's numbers, one-hots or a point of [-1, 1]^A, to B members of `space`."""
    if isinstance(space, spaces.Discrete):
        return lambda x: (x[:, : space.n].argmax(1) + space.start).tolist()

    if isinstance(space, spaces.MultiDiscrete):

        def decode_choices(x: np.ndarray) -> list[Any]:
            *one_hots, _padding = np.split(x, space.nvec.cumsum(), axis=1)
            choices = np.stack([one_hot.argmax(1) for one_hot in one_hots], 1)
            return list((choices.reshape(-1, *space.shape) + space.start).astype(space.dtype))

        return decode_choices

    low = space.low.astype(float).ravel()
    high = space.high.astype(float).ravel()
    # An integer Box stores infinity as its type's limit, and some environments write a float's limit to mean the same.
    has_low = space.bounded_below.ravel() & (low > -1e18)
    has_high = space.bounded_above.ravel() & (high < 1e18)
    low, high = np.where(has_low, low, high.clip(max=0) - REACH), np.where(has_high, high, low.clip(min=0) + REACH)
    whole = space.dtype.kind != "f"
    middle = (low + high) / 2
    half = (high - low + 1) / 2 if whole else (high - low) / 2  # each integer gets an equal share of [-1, 1]

    def decode(x: np.ndarray) -> list[Any]:
        x = middle + half * x[:, : len(low)]
        if whole:
            x = x.round()
        x = x.clip(low, high).astype(space.dtype).reshape(-1, *space.shape)
        return [x[b, ...] for b in range(len(x))]  # the dots keep an action of shape () an array

    return decode


def stated_limit(env: Any, option: Any = None) -> int | None:
    """The most steps in an episode: the largest `max_cycles` that an option, a wrapper or the environment states."""
    stated = [option, getattr(getattr(env, "unwrapped", None), "max_cycles", None)]
    for _ in range(100):  # a wrapper may make an episode of several of the inner environment's
        stated.append(getattr(env, "max_cycles", None))
        inside = getattr(env, "__dict__", {})
        env = inside.get("env", inside.get("aec_env"))
        if env is None:
            break
    limits = [int(x) for x in stated if isinstance(x, int | float | np.integer) and 0 < x < np.inf]
    return max(limits, default=None)


@contextmanager
def random_state_kept() -> Iterator[None]:
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([]):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@dataclass
class Pool:
    """The copies of one environment. Training and every evaluation use the same ones."""

    copies: list[Any]
    independent: bool | None = None  # whether they can play side by side; None until that has been tried


POOLS: dict[tuple[Any, str], Pool] = {}


class Row(NamedTuple):
    """One step of W episodes, with the fields of envs.Episodes."""

    obs: Annotated[np.ndarray, "W N O"]
    actions: Annotated[np.ndarray, "W N A"]
    rewards: Annotated[np.ndarray, "W N"]
    acted: Annotated[np.ndarray, "W N"]
    live: Annotated[np.ndarray, "W N"]


class Bridge:
    """`batch` episodes at a time of any module's parallel_env(**kwargs). It is an envs.Team, and envs.Outside.

    With `one_copy`, a second copy of the environment is never made, and episodes are played one after another.
    """

    def __init__(self, env_id: str, kwargs: dict[str, Any], batch: int, one_copy: bool = False) -> None:
        self.env_id = env_id
        self.kwargs = kwargs
        self.batch = batch
        self.parallel_env = find(env_id)
        self.watch: Callable[[Any], None] | None = None  # is shown the first copy before each step

        key = self.parallel_env, repr(kwargs)
        self.pool = POOLS.get(key) or Pool([self.make()])
        env = self.pool.copies[0]
        self.read_spaces(env)
        limit = stated_limit(env, kwargs.get("max_cycles"))
        self.longest_episode = LONGEST_EPISODE if limit is None else limit + 1  # some count their cycles from 0
        if key not in POOLS:
            self.start(env, 0, self.blank_row(1).obs[0])  # an older API or an action mask shows here, before training
            POOLS[key] = self.pool

        if not one_copy and self.pool.independent is None:
            self.pool.independent = self.copies_are_independent()
            if not self.pool.independent:
                print(f"Note: copies of {env_id} may share their state, so it plays one episode at a time.", file=sys.stderr)
        self.side_by_side = COPIES if self.pool.independent and not one_copy else 1

    def make(self) -> Any:
        try:
            return unchecked(self.parallel_env(**copy.deepcopy(self.kwargs)))
        except (TypeError, ValueError, AssertionError, ImportError) as error:  # PettingZoo checks options by assert
            given = json.dumps(self.kwargs, default=str)
            raise UserError(f"{self.env_id}.parallel_env() failed with --env-kwargs '{given}': {error}") from error

    def read_spaces(self, env: Any) -> None:
        if hasattr(env, "agent_iter") or not getattr(env, "possible_agents", None):
            raise UserError(f"{self.env_id}.parallel_env() must return a ParallelEnv that lists all its possible_agents.")
        self.index = {agent: i for i, agent in enumerate(env.possible_agents)}
        self.observation_spaces = [env.observation_space(agent) for agent in self.index]
        self.action_spaces = [env.action_space(agent) for agent in self.index]
        for agent, observed, chosen in zip(self.index, self.observation_spaces, self.action_spaces, strict=True):
            if not readable(observed) or not spaces.flatdim(observed):
                raise UserError(
                    f"{agent} of {self.env_id} observes {observed}. Wrap it to give a non-empty Box, Discrete, MultiDiscrete "
                    "or MultiBinary, or a Dict or Tuple of those with no action_mask, which the actors cannot obey."
                )
            if not isinstance(chosen, spaces.Box | spaces.Discrete | spaces.MultiDiscrete) or not spaces.flatdim(chosen):
                raise UserError(
                    f"{agent} of {self.env_id} acts in {chosen}. Wrap it to take a non-empty Box, Discrete or MultiDiscrete."
                )
        self.names = [str(agent) for agent in self.index]
        self.obs_sizes = [spaces.flatdim(space) for space in self.observation_spaces]
        self.action_sizes = [spaces.flatdim(space) for space in self.action_spaces]
        self.discrete: list[bool | list[int]] = [
            space.nvec.ravel().tolist() if isinstance(space, spaces.MultiDiscrete) else isinstance(space, spaces.Discrete)
            for space in self.action_spaces
        ]
        self.decoders = [decoder(space) for space in self.action_spaces]

    def copies_are_independent(self) -> bool:
        """Does an episode go as it did alone, while a second copy plays too? Not if both drive one simulator."""
        try:
            second = self.make()
        except Exception as error:
            fix = "If it can exist only once in a process, pass --num-envs 1."
            raise UserError(f"A second copy of {self.env_id} could not be made: {error!r}. {fix}") from error
        first = self.pool.copies[0]
        action = {agent: self.decoders[i](np.full((1, self.action_sizes[i]), 0.5))[0] for agent, i in self.index.items()}

        def trial(beside: Any = None) -> list[np.ndarray]:
            row = self.blank_row(1)
            with random_state_kept():
                agents = self.start(first, 0, row.obs[0])
                finished: set[Any] = set()
                seen: list[np.ndarray] = []
                while agents and len(seen) < self.longest_episode:  # a shared clock may show only in when it ends
                    if beside is not None and len(seen) < 10:  # a reset may be slow
                        with random_state_kept():  # sharing NumPy's global generator is no harm
                            self.start(beside, 1, self.blank_row(1).obs[0])
                            beside.step({agent: action[agent] for agent in beside.agents})
                    next_row = self.blank_row(1)
                    agents = self.step(first, {agent: action[agent] for agent in agents}, finished, row, next_row, 0)
                    seen.append(np.concatenate([row.rewards.ravel(), next_row.obs.ravel()]))
            return seen

        alone = trial()
        # An episode that does not even repeat fails this too. Nothing can be told of it, so we take the safe way.
        if second is first or not np.array_equal(alone, trial(beside=second), equal_nan=True):
            return False
        self.pool.copies.append(second)
        return True

    def blank_row(self, episodes: int) -> Row:
        shape = episodes, len(self.names)
        return Row(
            obs=np.zeros((*shape, max(self.obs_sizes)), np.float32),
            actions=np.zeros((*shape, max(self.action_sizes)), np.float32),
            rewards=np.zeros(shape, np.float32),
            acted=np.zeros(shape, bool),
            live=np.zeros(shape, bool),
        )

    def read(self, agent: Any, observations: dict[Any, Any], infos: Any, obs: Annotated[np.ndarray, "N O"]) -> None:
        """Copy an agent's observation into `obs` at once: an environment may write its next one over the same array."""
        i = self.index[agent]
        space = self.observation_spaces[i]
        size = self.obs_sizes[i]
        if "action_mask" in (infos.get(agent) or ()):
            raise UserError(
                f"{agent} of {self.env_id} has an action_mask in its info, which the actors cannot obey. "
                f"Wrap it to drop the mask and accept all of {self.action_spaces[i]}."
            )
        try:
            flat = self.flatten(space, observations[agent])
            obs[i, :size] = flat if flat.shape == (size,) else flat.reshape(size)
        except (ValueError, TypeError, LookupError) as error:
            raise UserError(f"{agent} of {self.env_id} got no observation that fits its space, {space}: {error!r}") from error

    def flatten(self, space: Any, observation: Any) -> np.ndarray:
        return np.asarray(observation if type(space) is spaces.Box else spaces.flatten(space, observation))

    def number(self, agent: Any, reward: Any) -> float:
        """A reward as a number. It may come as an array with one in it."""
        try:
            return reward if isinstance(reward, float) else float(np.asarray(reward).item())
        except ValueError, TypeError:
            raise UserError(f"{self.env_id} paid {agent} {reward!r}. Wrap it so that a reward is one number.") from None

    def unpack(self, result: Any, method: str, parts: list[str]) -> Any:
        """What reset() or step() returned, if it is a dictionary for each of `parts`, as today's PettingZoo has it."""
        if not isinstance(result, (tuple, list)) or len(result) != len(parts) or not all([hasattr(x, "get") for x in result]):
            raise UserError(
                f"{method}() of {self.env_id} must return {len(parts)} dictionaries: {', '.join(parts)}. "
                "It may follow an older PettingZoo API. Update it, or wrap it."
            )
        return result

    def in_play(self, env: Any, finished: set[Any]) -> list[Any]:
        """Who acts next. An episode is over once all have finished, even if the environment does not empty its list."""
        agents = [] if finished.issuperset(env.agents) else list(env.agents)
        for agent in agents:
            if agent in finished or agent not in self.index:
                raise UserError(
                    f"{self.env_id} lists {agent} in env.agents, though it has finished or is not in possible_agents. "
                    "PettingZoo allows neither. Correct the environment."
                )
        return agents

    def start(self, env: Any, seed: int, obs: Annotated[np.ndarray, "N O"]) -> list[Any]:
        """Reset one copy, and write its first observations into `obs`. Returns who acts first."""
        try:
            result = env.reset(seed=seed)
        except TypeError as error:
            if "'seed'" not in str(error):
                raise
            raise UserError(f"reset() of {self.env_id} takes no seed. It may follow an older API. Update it.") from error
        observations, infos = self.unpack(result, "reset", ["observations", "infos"])
        agents = self.in_play(env, set())
        if not agents:
            raise UserError(f"{self.env_id} has no agents after reset(). It must fill env.agents there.")
        for agent in agents:
            self.read(agent, observations, infos, obs)
        return agents

    def step(self, env: Any, actions: dict[Any, Any], finished: set[Any], row: Row, next_row: Row, b: int) -> list[Any]:
        """Step one copy, and write what happened into place `b` of the two rows. Returns who acts next."""
        agents = list(actions)  # now, since the environment may edit that dictionary
        observations, paid, ended, timed_out, infos = self.unpack(env.step(actions), "step", STEP_PARTS)
        if not paid.keys() <= self.index.keys() and not paid.keys() >= set(agents):
            raise UserError(f"{self.env_id} pays {list(paid)}, but its agents are {self.names}. Pay each under its name.")
        rewards = row.rewards
        for agent, i in self.index.items():
            rewards[b, i] = self.number(agent, paid.get(agent, 0.0))

        acted = row.acted
        next_obs = next_row.obs[b]
        staying = env.agents
        for agent in agents:
            i = self.index[agent]
            acted[b, i] = True
            if ended.get(agent) or timed_out.get(agent) or agent not in staying:
                finished.add(agent)
                next_row.live[b, i] = bool(timed_out.get(agent)) and not ended.get(agent)
                next_obs[i] = row.obs[b, i]  # PettingZoo only warns if a final observation is left out
                if observations.get(agent) is not None:
                    self.read(agent, observations, {}, next_obs)
        agents = self.in_play(env, finished)
        for agent in agents:
            self.read(agent, observations, infos, next_obs)
        return agents

    def require_finite(self, values: Annotated[np.ndarray, "B N ..."], what: str) -> None:
        """Past this point NaN means a lost record, so the environment's own must not get through."""
        if not np.isfinite(values).all():
            name = self.names[np.argwhere(~np.isfinite(values))[0, 1]]
            raise UserError(f"{self.env_id} gave {name} {what} that is NaN or infinite. Wrap it to give finite numbers.")

    def wave(self, policy: envs.Policy, seeds: list[int], first: int) -> list[Row]:
        """W episodes in lockstep, one for each seed. They have the places from `first` on in the batch."""
        W = len(seeds)
        places = slice(first, first + W)
        self.pool.copies += [self.make() for _ in range(W - len(self.pool.copies))]
        copies = self.pool.copies[:W]

        rows = [self.blank_row(W)]
        playing = [self.start(env, seed, obs) for env, seed, obs in zip(copies, seeds, rows[0].obs, strict=True)]
        finished: list[set[Any]] = [set() for _ in seeds]
        # An episode's place in the batch tells the policy whose seed it is, so the policy is always shown the whole batch.
        shown = np.zeros((len(self.names), max(self.obs_sizes), self.batch), np.float32)
        while any(playing):
            if len(rows) > self.longest_episode:
                raise UserError(
                    f"An episode of {self.env_id} has not ended after {self.longest_episode} steps. "
                    "Give the environment a time limit, and state it in an option or attribute named max_cycles."
                )
            if self.watch is not None and first == 0 and playing[0]:
                self.watch(copies[0])
            row, next_row = rows[-1], self.blank_row(W)
            rows.append(next_row)

            self.require_finite(row.obs, "an observation")
            shown[..., places] = row.obs.transpose(1, 2, 0)
            # A seed that has diverged acts NaN, which would stop the environment and with it the other seeds.
            chosen = policy(torch.as_tensor(shown)).nan_to_num().numpy(force=True)
            row.actions[:] = chosen[..., places].transpose(2, 0, 1)
            decoded = {agent: self.decoders[i](row.actions[:, i]) for agent, i in self.index.items()}

            for b, env in enumerate(copies):
                if playing[b]:
                    actions = {agent: decoded[agent][b] for agent in playing[b]}
                    playing[b] = self.step(env, actions, finished[b], row, next_row, b)
        self.require_finite(rows[-1].obs, "an observation")
        return rows

    def draw_seeds(self) -> list[int]:
        return torch.randint(2**31 - 1, (self.batch,)).tolist()

    def play(self, policy: envs.Policy, seeds: list[int] | None = None) -> envs.Episodes:
        """One whole episode for each place in the batch, padded with zeros to the longest. Resets are seeded from torch."""
        seeds = seeds or self.draw_seeds()
        W = self.side_by_side
        waves = {first: self.wave(policy, seeds[first : first + W], first) for first in range(0, self.batch, W)}

        height = max(map(len, waves.values()))  # T + 1
        whole = Row(*(np.zeros((self.batch, height, *x.shape[1:]), x.dtype) for x in self.blank_row(1)))
        for first, rows in waves.items():
            for field, steps in zip(whole, zip(*rows, strict=True), strict=True):
                field[first : first + W, : len(rows)] = np.stack(steps, 1)
        whole.actions[:] *= whole.acted[..., None]
        whole.live[:] |= whole.acted
        self.require_finite(whole.rewards.swapaxes(1, 2), "a reward")

        # A reward paid before an agent's first step or after its last has no record of its own, so it joins the nearest.
        takes_part = whole.acted.any(1, keepdims=True)
        for b, t, i in np.argwhere((whole.rewards != 0) & ~whole.acted & takes_part):
            its_steps = np.flatnonzero(whole.acted[b, :, i])
            nearest = t.clip(its_steps[0], its_steps[-1])
            whole.rewards[b, nearest, i] += whole.rewards[b, t, i]
            whole.rewards[b, t, i] = 0
        whole.rewards[:] *= takes_part  # an agent that is never there earns nothing
        return envs.Episodes(*map(torch.as_tensor, whole))


def filming_options(env_id: str, kwargs: dict[str, Any], one_copy: bool) -> dict[str, Any]:
    """Ask for pictures, if the environment has that option and another copy of it may be made."""
    parameters = inspect.signature(find(env_id)).parameters.values()
    if not one_copy and any(x.name == "render_mode" or x.kind is x.VAR_KEYWORD for x in parameters):
        return kwargs | {"render_mode": "rgb_array"}
    return kwargs


def film(bridge: Bridge, policy: envs.Policy, episodes: int, one_copy: bool) -> list[np.ndarray]:
    """The environment's own pictures of some episodes. The bridge has a batch of one."""
    frames = []

    def take_picture(env: Any) -> None:
        try:
            picture = np.array(env.render())
        except NotImplementedError, AttributeError:
            picture = np.array(None)
        if picture.ndim != 3 or picture.shape[2] not in (3, 4):
            raise UserError(f'{bridge.env_id} gives no picture from render() with render_mode="rgb_array". Leave out --gif.')
        if picture.dtype.kind == "f" and picture.max() <= 1:
            picture = 255 * picture
        frames.append(picture.astype(np.uint8))

    bridge.watch = take_picture
    if one_copy:  # it was made without the option, and no second one may be made
        env = bridge.pool.copies[0]
        getattr(env, "unwrapped", env).render_mode = "rgb_array"
    for _ in range(episodes):
        bridge.play(policy)
    return frames


class Scenario(ParallelEnv):
    """One world of envs.py, on the CPU. Make it with parallel_env()."""

    def __init__(self, env_id: str, world: Any, render_mode: str | None, graph: dict[str, Any] | None = None) -> None:
        """`graph` holds the radius and the number of slots, if agents are to observe their neighbours."""
        self.metadata = {"name": env_id, "render_modes": ["rgb_array"], "render_fps": 10, "is_parallelizable": True}
        self.world, self.render_mode, self.max_cycles = world, render_mode, envs.EPISODE_LENGTH
        self.possible_agents, self.np_random = list(world.names), np.random.default_rng()
        self.agents: list[str] = []
        self.navigation = isinstance(world, envs.Navigation)
        self.obs: dict[str, np.ndarray] = {}
        N = len(world.names)
        self.sizes = [8 if env_id == "line" else 6] * N if self.navigation else world.obs_sizes
        self.state_space = spaces.Box(-np.inf, np.inf, (sum(self.sizes),))
        self.observation_spaces: dict[str, Any] = {
            agent: spaces.Box(-np.inf, np.inf, (self.sizes[i],)) for i, agent in enumerate(world.names)
        }
        self.graph = graph
        if graph is not None:
            for agent, own in self.observation_spaces.items():
                neighbours = spaces.Box(-np.inf, np.inf, (graph["max_neighbours"], NEIGHBOUR_SIZE))
                sensed = spaces.MultiBinary(graph["max_neighbours"])
                self.observation_spaces[agent] = spaces.Dict(own=own, neighbours=neighbours, sensed=sensed)
        self.action_spaces = {
            agent: spaces.Discrete(len(envs.MOVES)) if self.navigation else spaces.Box(-1, 1, (world.action_sizes[i],))
            for i, agent in enumerate(world.names)
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy gets a random stream of its own, as one of mpe2 does. Vectorised copies would else play the same layouts."""
        self.__dict__.update(state)
        self.np_random = np.random.default_rng()

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    def observe(self, seen: Any) -> dict[str, Any]:
        rows = (envs.local_observation(seen, self.world.task) if self.navigation else seen)[..., 0].numpy()
        self.obs = {agent: rows[i, : self.sizes[i]].astype(np.float32) for i, agent in enumerate(self.possible_agents)}
        if self.graph is None:
            return {agent: x.copy() for agent, x in self.obs.items()}
        import sensing

        view, _ = sensing.sense(seen, sensing.WorldArgs(self.world.task, features="paper", **self.graph))
        shape = len(self.obs), self.graph["max_neighbours"]
        neighbours = np.zeros((*shape, NEIGHBOUR_SIZE), np.float32)
        sensed = np.zeros(shape, np.int8)
        K = len(view.nodes)  # there may be fewer entities than slots
        neighbours[:, :K] = view.nodes[:, 0].transpose(0, 1).numpy()
        sensed[:, :K] = view.sensed[:, 0, :, 0].T.numpy()
        return {
            agent: {"own": own.copy(), "neighbours": neighbours[i], "sensed": sensed[i]}
            for i, (agent, own) in enumerate(self.obs.items())
        }

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict[str, Any], dict[str, Any]]:
        """In navigation, `options` may place the "agents", "goals" or "obstacles", each as a list of (x, y)."""
        if seed is not None:
            self.np_random = np.random.default_rng(seed)
        with torch.device("cpu"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(int(self.np_random.integers(2**63)))  # torch.manual_seed would reseed GPUs
            seen = self.world.reset()
            if self.navigation and options:
                layout = {"agents": seen.pos, "goals": seen.landmarks, "obstacles": seen.obstacles}
                for name in layout.keys() & options.keys():
                    points = np.array(options[name], float)
                    points = points if points.size else points.reshape(0, 2)
                    count = points.shape[:1] if name == "obstacles" else layout[name].shape[:1]
                    if points.shape != (*count, 2) or not np.isfinite(points).all():
                        wanted = "a list of" if name == "obstacles" else count[0]
                        raise ValueError(f'options["{name}"] must be {wanted} finite (x, y) here, not {options[name]}.')
                    layout[name] = torch.tensor(points[..., None], dtype=seen.pos.dtype)
                seen = self.world.place(*layout.values())
            self.agents, self.time = list(self.possible_agents), 0
            return self.observe(seen), {agent: {} for agent in self.agents}

    def step(self, actions: dict[str, Any]) -> Step:
        if not (agents := self.agents):
            raise ValueError("No episode is under way. Call reset() first.")
        joint = np.zeros((len(agents), 1 if self.navigation else max(self.world.action_sizes)))
        for i, agent in enumerate(agents):
            x, size = np.array(actions.get(agent), float).ravel(), 1 if self.navigation else self.world.action_sizes[i]
            if x.size != size or not np.isfinite(x).all() or (self.navigation and x[0] not in range(len(envs.MOVES))):
                raise ValueError(f"{agent} needs an action from {self.action_spaces[agent]}, not {actions.get(agent)}.")
            joint[i, :size] = x
        with torch.device("cpu"):
            moves = torch.tensor(joint.tolist())
            seen, own = self.world.step(moves.long() if self.navigation else moves.clamp(-1, 1)[..., None])
            obs = self.observe(seen)
        rewards = dict(zip(agents, own[:, 0].tolist(), strict=True))
        infos = {agent: {"own_reward": reward} if self.navigation else {} for agent, reward in rewards.items()}
        if self.navigation:
            rewards = dict.fromkeys(agents, sum(rewards.values()))
        self.time += 1
        self.agents = agents if self.time < envs.EPISODE_LENGTH else []
        return obs, rewards, dict.fromkeys(agents, False), dict.fromkeys(agents, not self.agents), infos

    def state(self) -> np.ndarray:
        """Every agent's observation, end to end, as in MPE."""
        return np.concatenate(list(self.obs.values()))

    def render(self) -> Annotated[np.ndarray, "480 480 3"]:
        if self.render_mode is None or not self.obs:
            raise ValueError('To render, pass render_mode="rgb_array" to parallel_env(), and call reset() first.')
        import draw

        return np.array(draw.frame(self.world))


def parallel_env(env_id: str, render_mode: str | None = None, observation: str = "own", **options: Any) -> Scenario:
    """speaker_listener, tag, target, coverage, formation or line. Options are named like the flags: num_agents=7."""
    worlds = {"speaker_listener": envs.SpeakerListener, "tag": envs.Tag} | dict.fromkeys(envs.TASKS, envs.Navigation)
    if env_id not in worlds:
        raise ValueError(f"There is no scenario '{env_id}'. Choose from {', '.join(worlds)}.")
    known = [name for name in inspect.signature(worlds[env_id]).parameters if name not in ("batch", "task")]
    if observation == "graph" and env_id in envs.TASKS:
        known += ["radius", "max_neighbours"]
    elif observation != "own":
        raise ValueError(f'observation is "own" or, in {", ".join(envs.TASKS)}, "graph". It cannot be {observation!r} here.')
    for name, value in options.items():
        if name not in known:
            raise ValueError(f"{env_id} has no option {name}. It takes {', '.join(known)}, observation and render_mode.")
        least = int(name != "num_obstacles")
        if name.startswith(("num_", "max_")) and not (isinstance(value, int | np.integer) and value >= least):
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if render_mode not in (None, "rgb_array"):
        raise ValueError(f'render_mode is "rgb_array" or None, not {render_mode!r}. Show the frames as you like.')
    task: dict[str, Any] = {"task": env_id} if env_id in envs.TASKS else {}
    radius = options.pop("radius", 1.0)
    slots = options.pop("max_neighbours", None)
    if not (isinstance(radius, int | float) and radius >= 0) or (slots or 0) >= envs.CANDIDATES:
        raise ValueError(f"radius must be 0 or more, and max_neighbours at most {envs.CANDIDATES - 1}.")
    with torch.device("cpu"):
        world: Any = worlds[env_id](1, **task, **options)
    if observation == "own":
        return Scenario(env_id, world, render_mode)
    import sensing

    landmarks = sensing.count_landmarks(sensing.WorldArgs(env_id, num_agents=len(world.names)))
    others = len(world.names) - 1 + options.get("num_obstacles", sensing.WorldArgs.num_obstacles) + landmarks
    graph = {"radius": radius, "max_neighbours": slots or min(others, envs.CANDIDATES - 1)}
    return Scenario(env_id, world, render_mode, graph)


class LoseRecords(wrappers.BaseParallelWrapper):
    """Agents still see and earn the truth; what gets lost is the learner's copy, which step() adds to the infos.

        infos[agent]["arrived"]   the paper's m for the step just taken
        infos[agent]["record"]    its "observation", "action" and "reward", each None if lost

    The observation is the one that the agent acted on. An agent's last record also carries its "final_observation".
    """

    def __init__(
        self,
        env: Any,
        p_missing: float | Sequence[float] = 0.0,
        burst_length: float | None = None,
        lose: str = "record",
        loss_trace: str | Path | None = None,
    ) -> None:
        """`p_missing` is one probability, or one for each of possible_agents. See envs.Link for the rest."""
        super().__init__(env)
        self.index = {agent: i for i, agent in enumerate(getattr(env, "possible_agents", []))}
        rates = np.array(p_missing, float)
        if not self.index or rates.shape not in ((), (len(self.index),)):
            raise ValueError(f"p_missing is one probability, or one for each of env.possible_agents, {list(self.index)}.")
        if lose not in ("record", "observation", "action", "reward"):
            raise ValueError(f"lose is 'record', 'observation', 'action' or 'reward', not {lose!r}.")
        with torch.device("cpu"):
            trace = None
            if loss_trace is not None:
                trace = envs.unpack_trace(envs.read_trace(loss_trace), [str(agent) for agent in self.index])
            self.link = envs.Link(np.broadcast_to(rates, len(self.index)).tolist(), burst_length, lose, trace)
        self.stretch = stated_limit(env) or 1  # with no stated limit, an episode may run over the trace's end, into its start
        self.link.require_steps(self.stretch)
        self.lost: torch.Tensor | None = None  # who lost the last step's record
        self.trace_start = 0
        self.steps_taken = 0
        self.loss_random = np.random.default_rng()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy gets a random stream of its own, or vectorised copies would all lose the same records."""
        self.__dict__.update(state)
        self.loss_random = np.random.default_rng()

    def next_losses(self) -> list[bool]:
        """For each possible agent, whether its record of this step is lost."""
        self.steps_taken += 1
        if self.link.trace is None:
            self.lost = self.link.advance(self.lost, torch.from_numpy(self.loss_random.random(len(self.index))))
            return self.lost.tolist()
        self.link.require_steps(self.steps_taken)
        return self.link.trace[(self.trace_start + self.steps_taken - 1) % len(self.link.trace)].tolist()

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict[Any, Any], dict[Any, Any]]:
        if seed is not None:  # with the bare seed, the losses would be the very draws that lay out the episode
            self.loss_random = np.random.default_rng([seed, 1])
        observations, infos = self.env.reset(seed=seed, options=options)
        self.lost = None
        self.steps_taken = 0
        if self.link.trace is not None:
            self.trace_start = int(self.loss_random.integers(len(self.link.trace) - self.stretch + 1))
        self.seen = copy.deepcopy(observations)  # an environment may write its next observation over the same array
        return observations, infos

    def step(self, actions: dict[Any, Any]) -> Step:
        taken = {agent: copy.deepcopy(actions.get(agent)) for agent in self.env.agents}
        observations, rewards, ended, timed_out, infos = self.env.step(actions)
        acted_on, self.seen, infos = self.seen, copy.deepcopy(observations), dict(infos)
        lost = self.next_losses()
        for agent, action in taken.items():
            record = {"observation": acted_on[agent], "action": action, "reward": rewards.get(agent, 0.0)}
            if ended.get(agent) or timed_out.get(agent):
                record["final_observation"] = self.seen.get(agent)
            if lost[self.index[agent]]:
                record = {part: None if self.link.loses(part.removeprefix("final_")) else x for part, x in record.items()}
            infos[agent] = {**infos.get(agent, {}), "arrived": not lost[self.index[agent]], "record": record}
        return observations, rewards, ended, timed_out, infos
