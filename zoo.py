"""PettingZoo in both directions (docs/pettingzoo.md).

    Bridge          their ParallelEnv, played as the batches of whole episodes that ia_marl.py learns from
    parallel_env    our six scenarios, as a ParallelEnv for their code
    LoseRecords     our loss of records, around any ParallelEnv

Shapes: B episodes, T steps, N agents; O and A are the largest observation and action.
"""

import copy
import importlib
import inspect
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import Annotated, Any

import numpy as np
import torch
from gymnasium import spaces
from pettingzoo import ParallelEnv
from pettingzoo.utils import conversions, wrappers

import envs
from runlog import UserError

COPIES = 64  # a larger batch is played in waves, since one copy of an environment can take megabytes
LONGEST_EPISODE = 1000  # for an environment that states no max_cycles
REACH = 10.0  # how far an action goes towards an infinite bound
POOLS: dict[tuple[Any, str, int], list[Any]] = {}  # every evaluation asks for the same copies again

Step = tuple[dict[Any, Any], dict[Any, float], dict[Any, bool], dict[Any, bool], dict[Any, dict[str, Any]]]


def find(env_id: str) -> Callable[..., Any]:
    """The parallel_env() of the module named `env_id`."""
    hint = "Give speaker_listener, tag, or a module with a PettingZoo parallel_env(), such as mpe2.simple_spread_v4."
    if env_id in envs.TASKS:
        raise UserError(f"--env-id {env_id} is a task of informarl.py. {hint}")
    if not all(part.isidentifier() for part in env_id.split(".")):
        raise UserError(f"--env-id '{env_id}' is not the name of a module. {hint}")
    if os.getcwd() not in sys.path:  # Python looks beside the script, not in the folder where the command was typed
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

    They change no number, and they take two thirds of the time of a step in mpe2's speaker-listener.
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
    """From the policy's numbers, a one-hot or a point of [-1, 1]^A, to B members of `space`."""
    if isinstance(space, spaces.Discrete):
        return lambda x: (x[:, : space.n].argmax(1) + space.start).tolist()
    low, high = space.low.astype(float).ravel(), space.high.astype(float).ravel()
    # An integer Box stores infinity as its type's limit, and some environments write a float's limit to mean the same.
    below, above = space.bounded_below.ravel() & (low > -1e18), space.bounded_above.ravel() & (high < 1e18)
    low, high = np.where(below, low, high.clip(max=0) - REACH), np.where(above, high, low.clip(min=0) + REACH)
    whole = space.dtype.kind != "f"
    middle, half = (low + high) / 2, (high - low + whole) / 2  # each integer gets an equal share of [-1, 1]

    def decode(x: np.ndarray) -> list[Any]:
        x = middle + half * x[:, : len(low)]
        x = (x.round() if whole else x).clip(low, high).astype(space.dtype).reshape(-1, *space.shape)
        return [x[b, ...] for b in range(len(x))]  # the dots keep an action of shape () an array

    return decode


class Bridge:
    """`batch` episodes at a time of any module's parallel_env(**kwargs)."""

    def __init__(self, env_id: str, kwargs: dict[str, Any], batch: int, one_copy: bool = False) -> None:
        self.env_id, self.batch, make = env_id, batch, find(env_id)
        self.make = lambda: unchecked(make(**copy.deepcopy(kwargs)))
        self.pool = POOLS.setdefault((make, repr(kwargs), batch), [])
        try:
            env = self.pool[0] if self.pool else self.make()
        except (TypeError, ValueError, AssertionError, ImportError) as error:  # PettingZoo checks options by assert
            given = json.dumps(kwargs, default=str)
            raise UserError(f"{env_id}.parallel_env() failed with --env-kwargs '{given}': {error}") from error
        if hasattr(env, "agent_iter") or not getattr(env, "possible_agents", None):
            raise UserError(f"{env_id}.parallel_env() must return a ParallelEnv that lists all its possible_agents.")
        self.index = {agent: i for i, agent in enumerate(env.possible_agents)}
        self.observation_spaces = [env.observation_space(agent) for agent in self.index]
        self.action_spaces = [env.action_space(agent) for agent in self.index]
        for agent, observed, chosen in zip(self.index, self.observation_spaces, self.action_spaces, strict=True):
            if not readable(observed) or not spaces.flatdim(observed):
                raise UserError(
                    f"{agent} of {env_id} observes {observed}. Wrap it to give a non-empty Box, Discrete, MultiDiscrete or "
                    "MultiBinary, or a Dict or Tuple of those with no action_mask, which the actors cannot obey."
                )
            if not isinstance(chosen, spaces.Box | spaces.Discrete) or not spaces.flatdim(chosen):
                raise UserError(f"{agent} of {env_id} acts in {chosen}. Wrap it to take a non-empty Box or a Discrete.")
        self.names = [str(agent) for agent in self.index]
        self.obs_sizes = [spaces.flatdim(space) for space in self.observation_spaces]
        self.action_sizes = [spaces.flatdim(space) for space in self.action_spaces]
        self.discrete = [isinstance(space, spaces.Discrete) for space in self.action_spaces]
        self.decoders = [decoder(space) for space in self.action_spaces]
        stated: Any = kwargs.get("max_cycles", getattr(getattr(env, "unwrapped", env), "max_cycles", None))
        known = isinstance(stated, int | float | np.integer) and 0 < stated < np.inf
        self.longest_episode = int(stated) + 1 if known else LONGEST_EPISODE  # some count their cycles from 0
        if not self.pool:
            self.start(env, 0, np.zeros((len(self.names), max(self.obs_sizes)), np.float32))  # masks may come in infos
            self.pool.append(env)

    def read(self, agent: Any, observations: dict[Any, Any], infos: Any, row: Annotated[np.ndarray, "N O"]) -> None:
        """Copy an agent's observation into `row` at once: an environment may write its next one over the same array."""
        i = self.index[agent]
        space, size = self.observation_spaces[i], self.obs_sizes[i]
        if "action_mask" in (infos.get(agent) or ()):
            raise UserError(
                f"{agent} of {self.env_id} has an action_mask in its info, which the actors cannot obey. "
                f"Wrap it to drop the mask and accept all of {self.action_spaces[i]}."
            )
        try:
            x = observations[agent]
            row[i, :size] = np.asarray(x if type(space) is spaces.Box else spaces.flatten(space, x)).reshape(size)
        except (ValueError, TypeError, LookupError) as error:
            raise UserError(f"{agent} of {self.env_id} got no observation that fits its space, {space}: {error!r}") from error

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

    def start(self, env: Any, seed: int, row: Annotated[np.ndarray, "N O"]) -> list[Any]:
        observations, infos = env.reset(seed=seed)
        if not (agents := self.in_play(env, set())):
            raise UserError(f"{self.env_id} has no agents after reset(). It must fill env.agents there.")
        for agent in agents:
            self.read(agent, observations, infos, row)
        return agents

    def require_finite(self, values: Annotated[np.ndarray, "B N ..."], what: str) -> None:
        """Past this point NaN means a lost record, so the environment's own must not get through."""
        if not np.isfinite(values).all():
            name = self.names[np.argwhere(~np.isfinite(values))[0, 1]]
            raise UserError(f"{self.env_id} gave {name} {what} that is NaN or infinite. Wrap it to give finite numbers.")

    def wave(self, policy: envs.Policy, seeds: list[int], first: int) -> list[list[np.ndarray]]:
        """W episodes in lockstep, one per seed, from place `first` on. Returns the rows of Episodes, each part (W, N, ...)."""
        W, N, O, A = len(seeds), len(self.names), max(self.obs_sizes), max(self.action_sizes)
        self.pool += [self.make() for _ in range(W - len(self.pool))]

        def blank() -> list[np.ndarray]:
            numbers = [np.zeros((W, N, *width), np.float32) for width in ([O], [A], [])]
            return [*numbers, np.zeros((W, N), bool), np.zeros((W, N), bool)]

        rows = [blank()]
        playing = [self.start(env, seed, row) for env, seed, row in zip(self.pool, seeds, rows[0][0], strict=False)]
        finished: list[set[Any]] = [set() for _ in seeds]
        # An episode's place in the batch tells the policy whose seed it is, so the policy is always shown the whole batch.
        shown = torch.zeros(N, O, self.batch)
        while any(playing):
            if len(rows) > self.longest_episode:
                raise UserError(
                    f"An episode of {self.env_id} has not ended after {self.longest_episode} steps. "
                    "Give the environment a time limit, and state it in an option or attribute named max_cycles."
                )
            rows.append(blank())
            (obs, actions, rewards, acted, live), (next_obs, _, _, _, next_live) = rows[-2:]
            self.require_finite(obs, "an observation")
            shown[..., first : first + W] = torch.as_tensor(obs).permute(1, 2, 0)
            # A seed that has diverged acts NaN, which would stop the environment and with it the other seeds.
            actions[:] = policy(shown)[..., first : first + W].nan_to_num().permute(2, 0, 1).numpy(force=True)
            decoded = [decode(actions[:, i]) for i, decode in enumerate(self.decoders)]
            for b, (env, agents) in enumerate(zip(self.pool, playing, strict=False)):
                if not agents:
                    continue
                observations, paid, ended, timed_out, infos = env.step({a: decoded[self.index[a]][b] for a in agents})
                for agent, i in self.index.items():
                    rewards[b, i] = paid.get(agent, 0)
                for agent in agents:
                    i = self.index[agent]
                    acted[b, i] = live[b, i] = True
                    if ended.get(agent) or timed_out.get(agent) or agent not in env.agents:
                        finished[b].add(agent)
                        next_live[b, i] = timed_out.get(agent) and not ended.get(agent)
                        next_obs[b, i] = obs[b, i]  # PettingZoo only warns if a final observation is left out
                        if observations.get(agent) is not None:
                            self.read(agent, observations, {}, next_obs[b])
                playing[b] = self.in_play(env, finished[b])
                for agent in playing[b]:
                    self.read(agent, observations, infos, next_obs[b])
            actions *= acted[..., None]
            self.require_finite(rewards, "a reward")
        self.require_finite(rows[-1][0], "an observation")
        return rows

    def play(self, policy: envs.Policy) -> envs.Episodes:
        """One whole episode for each place in the batch, padded with zeros to the longest. Resets are seeded from torch."""
        seeds = torch.randint(2**31 - 1, (self.batch,)).tolist()
        waves = {first: self.wave(policy, seeds[first : first + COPIES], first) for first in range(0, self.batch, COPIES)}
        height = max(map(len, waves.values()))  # T + 1
        parts = [np.zeros((self.batch, height, *x.shape[1:]), x.dtype) for x in waves[0][0]]
        for first, rows in waves.items():
            for whole, steps in zip(parts, zip(*rows, strict=True), strict=True):
                whole[first : first + COPIES, : len(rows)] = np.stack(steps, 1)
        # A reward paid before an agent's first step or after its last has no record of its own, so it joins the nearest.
        _, _, rewards, acted, _ = parts
        for b, t, i in np.argwhere((rewards != 0) & ~acted & acted.any(1, keepdims=True)):
            rewards[b, t.clip(*acted[b, :, i].nonzero()[0][[0, -1]]), i] += rewards[b, t, i]
            rewards[b, t, i] = 0
        return envs.Episodes(*map(torch.as_tensor, parts))


class Scenario(ParallelEnv):
    """One world of envs.py, on the CPU. Make it with parallel_env()."""

    def __init__(self, env_id: str, world: Any, render_mode: str | None) -> None:
        self.metadata = {"name": env_id, "render_modes": ["rgb_array"], "render_fps": 10, "is_parallelizable": True}
        self.world, self.render_mode, self.max_cycles = world, render_mode, envs.EPISODE_LENGTH
        self.possible_agents, self.np_random = list(world.names), np.random.default_rng()
        self.agents: list[str] = []
        self.navigation = isinstance(world, envs.Navigation)
        self.obs: dict[str, np.ndarray] = {}
        N = len(world.names)
        self.sizes = [8 if env_id == "line" else 6] * N if self.navigation else world.obs_sizes
        self.state_space = spaces.Box(-np.inf, np.inf, (sum(self.sizes),))
        self.observation_spaces = {a: spaces.Box(-np.inf, np.inf, (self.sizes[i],)) for i, a in enumerate(world.names)}
        self.action_spaces = {
            agent: spaces.Discrete(len(envs.MOVES)) if self.navigation else spaces.Box(-1, 1, (world.action_sizes[i],))
            for i, agent in enumerate(world.names)
        }

    def observation_space(self, agent: str) -> Any:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Any:
        return self.action_spaces[agent]

    def observe(self, seen: Any) -> dict[str, np.ndarray]:
        rows = (envs.local_observation(seen, self.world.task) if self.navigation else seen)[..., 0].numpy()
        self.obs = {agent: rows[i, : self.sizes[i]].astype(np.float32) for i, agent in enumerate(self.possible_agents)}
        return {agent: x.copy() for agent, x in self.obs.items()}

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


def parallel_env(env_id: str, render_mode: str | None = None, **options: Any) -> Scenario:
    """speaker_listener, tag, target, coverage, formation or line. Options are named like the flags: num_agents=7."""
    worlds = {"speaker_listener": envs.SpeakerListener, "tag": envs.Tag} | dict.fromkeys(envs.TASKS, envs.Navigation)
    if env_id not in worlds:
        raise ValueError(f"There is no scenario '{env_id}'. Choose from {', '.join(worlds)}.")
    known = [name for name in inspect.signature(worlds[env_id]).parameters if name not in ("batch", "task")]
    for name, value in options.items():
        if name not in known:
            raise ValueError(f"{env_id} has no option {name}. It takes {', '.join(known)} and render_mode.")
        least = int(name != "num_obstacles")
        if name.startswith("num_") and not (isinstance(value, int | np.integer) and value >= least):
            raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if render_mode not in (None, "rgb_array"):
        raise ValueError(f'render_mode is "rgb_array" or None, not {render_mode!r}. Show the frames as you like.')
    task: dict[str, Any] = {"task": env_id} if env_id in envs.TASKS else {}
    with torch.device("cpu"):
        return Scenario(env_id, worlds[env_id](1, **task, **options), render_mode)


class LoseRecords(wrappers.BaseParallelWrapper):
    """Agents still see and earn the truth; what gets lost is the learner's copy, which step() adds to the infos.

        infos[agent]["arrived"]   the paper's m for the step just taken
        infos[agent]["record"]    its "observation", "action" and "reward", each None if lost

    The observation is the one that the agent acted on. An agent's last record also carries its "final_observation".
    """

    def __init__(
        self, env: Any, p_missing: float | Sequence[float], burst_length: float | None = None, lose: str = "record"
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
            self.link = envs.Link(np.broadcast_to(rates, len(self.index)).tolist(), burst_length, lose)
        self.loss_random = np.random.default_rng()

    def reset(self, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict[Any, Any], dict[Any, Any]]:
        if seed is not None:  # with the bare seed, the losses would be the very draws that lay out the episode
            self.loss_random = np.random.default_rng([seed, 1])
        observations, infos = self.env.reset(seed=seed, options=options)
        self.lost: torch.Tensor | None = None
        self.seen = copy.deepcopy(observations)  # an environment may write its next observation over the same array
        return observations, infos

    def step(self, actions: dict[Any, Any]) -> Step:
        taken = {agent: copy.deepcopy(actions.get(agent)) for agent in self.env.agents}
        observations, rewards, ended, timed_out, infos = self.env.step(actions)
        acted_on, self.seen, infos = self.seen, copy.deepcopy(observations), dict(infos)
        self.lost = self.link.advance(self.lost, torch.from_numpy(self.loss_random.random(len(self.index))))
        lost = self.lost.tolist()
        for agent, action in taken.items():
            record = {"observation": acted_on[agent], "action": action, "reward": rewards.get(agent, 0.0)}
            if ended.get(agent) or timed_out.get(agent):
                record["final_observation"] = self.seen.get(agent)
            if lost[self.index[agent]]:
                record = {part: None if self.link.loses(part.removeprefix("final_")) else x for part, x in record.items()}
            infos[agent] = {**infos.get(agent, {}), "arrived": not lost[self.index[agent]], "record": record}
        return observations, rewards, ended, timed_out, infos
