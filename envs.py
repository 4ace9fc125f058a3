"""The worlds of both papers, batched in torch, and the link that loses their records on the way to the learner.

    1. Physics       move, contact_force            what all six scenarios share
    2. Worlds        World, play, scores            what IA-MARL needs of a world, and how to write one
    3. IA-MARL's     SpeakerListener, Tag
    4. InforMARL's   Navigation                     Target, Coverage, Formation and Line
    5. The link      LossArgs, Link, Records        which records reach the learner, and how it lays them out

Shapes: B worlds, T steps, N agents; O and A are the largest observation and action.
B is the last axis while a world runs, so positions are (N, 2, B). Every operation then runs along long, contiguous
rows, where a last axis of size 2 would leave a CPU's vector units idle.
A world is built and reset on torch's default device, so torch.set_default_device("cuda") moves everything to a GPU.
Its steps run without that default, so they name the device of any tensor that they make (see `without_default_device`).
"""

import base64
import codecs
import csv
import functools
import json
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Protocol, runtime_checkable

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor


class UserError(ValueError):
    """Something that the user can put right: the command line shows its message alone."""


@contextmanager
def without_default_device() -> Iterator[None]:
    """For hot loops. Torch keeps a GPU as its default by a Python hook on every call, which slows small calls badly.

    In here a new tensor needs `device=x.device`, or a function such as `torch.zeros_like`.
    """
    device = torch.get_default_device()
    if device.type != "cpu":
        torch.set_default_device(None)
    lifted = torch.get_default_device() != device  # not so within the caller's own `with torch.device(...)`
    try:
        yield
    finally:
        if lifted:
            torch.set_default_device(device)


@functools.cache
def constant(values: tuple, device: torch.device) -> Tensor:
    """These numbers as a tensor, made only once: a CUDA graph cannot copy them from the CPU on each step."""
    return torch.tensor(values, device=device)


# 1. Physics: that of the multi-agent particle environment (MPE). Every body is a disc of mass 1.

EPISODE_LENGTH = 25
DT = 0.1  # seconds in a step
DAMPING = 0.25  # the share of its velocity that a body loses on each step


def length(x: Annotated[Tensor, "... 2 B"]) -> Annotated[Tensor, "... B"]:
    dx, dy = x.unbind(-2)
    return (dx * dx).addcmul_(dy, dy).sqrt_()  # sqrt(dx^2 + dy^2), with no temporary copies


def uniform(count: int, half_width: float, batch: int) -> Annotated[Tensor, "count 2 B"]:
    """Random points in the square from -half_width to half_width."""
    return torch.empty(count, 2, batch).uniform_(-half_width, half_width)


def contact_force(
    offset: Annotated[Tensor, "N V 2 B"], distance: Annotated[Tensor, "N V B"], reach: Tensor | float
) -> Annotated[Tensor, "N 2 B"]:
    """MPE's soft contact. Each of V bodies at `offset` pushes back with 100 k softplus((reach - d) / k), where k = 0.001.

    `reach` is the distance at which two bodies touch. A body exerts nothing on itself, since its offset is zero.
    """
    depth = (reach - distance).clamp_(min=-0.03)  # further apart the force is below 1e-13, and exp() would be slow
    overlap = F.softplus(depth, beta=1000)  # a smooth max(depth, 0)
    per_unit_offset = overlap / distance.clamp(min=1e-12)  # dividing by d turns the offset into a direction
    return -100 * (offset * per_unit_offset.unsqueeze(2)).sum(1)


def move(
    pos: Tensor, vel: Tensor, force: Tensor, top_speed: Tensor | float | None, position_first: bool = False
) -> tuple[Tensor, Tensor]:
    """One step, on (N, 2, B). The original MPE moves with the new velocity; mpe2 (`position_first`) with the old."""
    new_vel = torch.add((1 - DAMPING) * vel, force, alpha=DT)  # v' = 0.75 v + F dt
    if top_speed is not None:
        excess = (length(new_vel) / top_speed).clamp_(min=1)
        new_vel = new_vel / excess.unsqueeze(1)
    new_pos = torch.add(pos, vel if position_first else new_vel, alpha=DT)  # p' = p + v' dt
    return new_pos, new_vel


# 2. Worlds


class Episodes(NamedTuple):
    """Whole episodes of B worlds. Row t holds (o_t, a_t, r_t); one more row holds the observation after the last step."""

    obs: Annotated[Tensor, "B T+1 N O"]  # agents with fewer numbers are padded with zeros
    actions: Annotated[Tensor, "B T+1 N A"]
    rewards: Annotated[Tensor, "B T+1 N"]
    acted: Annotated[Tensor, "B T+1 N"]  # the agent took step t, so it has a record to lose
    live: Annotated[Tensor, "B T+1 N"]  # it has a future at t: true after a time limit, false after a real ending


Policy = Callable[[Annotated[Tensor, "N O B"]], Annotated[Tensor, "N A B"]]
Play = Callable[[Policy], Episodes]
Scores = dict[str, Tensor]  # under each name, one number per seed

# Every seed of every method is scored on the same episodes, so that luck in their layouts cannot part two of them.
# They are drawn on the CPU from these seeds. The log has episodes of its own: tune on those, and leave the test unseen.
LOG_SEED, TEST_SEED = 1_000_000_001, 1_000_000_002


class Team(Protocol):
    """Who lives in a world. Each list has one entry for each agent."""

    names: list[str]
    obs_sizes: list[int]  # how many numbers it observes
    action_sizes: list[int]  # how many numbers its action has

    @property
    def discrete(self) -> Sequence[bool | list[int]]:
        """False: each number of the action lies in [-1, 1]. True: it is one-hot. [3, 2]: two one-hots of these sizes."""


class World(Team, Protocol):
    """B copies of a scenario for ia_marl.py. To write one, give a class the four lists of Team and these two methods.

    - Return it from ia_marl.make_env, with `partial(envs.play, world)` as the function that plays it.
    - Pad smaller observations with zeros. Smaller actions arrive padded too.
    - Draw random numbers from torch alone, so that --seed and --resume hold.
    - In `step`, give a new tensor `device=actions.device`, or it lands on the CPU.
    - For scores and yardsticks of its own, add the two methods of `Judged`.

    docs/extending.md has an example. A PettingZoo environment needs no code: zoo.py makes an `Outside` world of it.
    """

    def reset(self) -> Annotated[Tensor, "N O B"]:
        """Start a new episode in every copy, and return the first observations."""

    def step(self, actions: Annotated[Tensor, "N A B"]) -> tuple[Annotated[Tensor, "N O B"], Annotated[Tensor, "N B"]]:
        """Return the next observations, and each agent's reward."""


class Contest(NamedTuple):
    """What a world needs to judge a policy. Seeds are judged one at a time, so S is 1."""

    returns: Callable[[Policy], Annotated[Tensor, "S N"]]  # each agent's mean return, always on the same episodes
    ours: Policy
    random: Policy
    opponents: list[Policy]  # in tag: fixed policies, each of which can move the predators and the prey


@runtime_checkable
class Judged(Protocol):
    """A world with scores of its own."""

    def scores(self, contest: Contest) -> Scores:
        """Our policy's scores, with `return` among them."""

    def yardsticks(self, contest: Contest) -> Scores:
        """What simple policies score, so that a reader knows the scale."""


@runtime_checkable
class Outside(Protocol):
    """A world that is not written in torch (zoo.Bridge). Its episodes vary in length, and take long to play."""

    longest_episode: int


def require_shape(what: str, x: Tensor, *shape: int) -> tuple[int, ...]:
    if x.shape != shape:
        raise UserError(f"The world's {what} must have the shape {shape}, not {tuple(x.shape)}. See envs.World.")
    return shape


def play(world: World, policy: Policy) -> Episodes:
    """One episode in each of the world's copies. They all end by the time limit, which is not a terminal state."""
    # Everything is copied, since a world may write its next step over the same tensors.
    obs = [world.reset().clone()]
    N, _, B = require_shape("reset()'s observations", obs[0], len(world.names), max(world.obs_sizes), obs[0].shape[-1])
    actions = []
    rewards = []
    with without_default_device():
        for _ in range(EPISODE_LENGTH):
            action = policy(obs[-1])
            next_obs, reward = world.step(action.clone())
            require_shape("step()'s observations", next_obs, *obs[0].shape)
            require_shape("step()'s rewards", reward, N, B)
            obs.append(next_obs.clone())
            actions.append(action)
            rewards.append(reward.clone())

    # The last row has an observation alone.
    actions.append(0 * actions[0])
    rewards.append(0 * rewards[0])

    def by_episode(steps: list[Tensor]) -> Tensor:
        return torch.stack(steps).movedim(-1, 0)  # (T + 1, ..., B) -> (B, T + 1, ...)

    all_rewards = by_episode(rewards)
    is_step = torch.arange(EPISODE_LENGTH + 1) < EPISODE_LENGTH
    acted = is_step[:, None].expand_as(all_rewards)
    return Episodes(by_episode(obs), by_episode(actions), all_rewards, acted, live=torch.ones_like(acted))


def scores(world: Team, contest: Contest) -> Scores:
    """Unless the world has scores of its own: the mean return over agents, and each agent's."""
    if isinstance(world, Judged):
        return world.scores(contest)
    ours = contest.returns(contest.ours)
    found = {"return": ours.nanmean(1)}
    for agent, name in enumerate(world.names):  # in a competitive game the mean over agents says nothing
        found[f"return/{name}"] = ours[:, agent]
    return found


def yardsticks(world: Team, contest: Contest) -> Scores:
    """Unless the world has yardsticks of its own: the return of random actions."""
    if isinstance(world, Judged):
        return world.yardsticks(contest)
    return {"random_actions": contest.returns(contest.random).nanmean(1)}


def probe(make_world: Callable[[int], tuple[Team, Play]]) -> dict[str, Tensor]:
    """What a world answers to fixed actions from fixed layouts (runlog.py, part 3). An outside one is not asked."""
    B, STEPS = 32, 8  # later on, collisions have magnified the rounding errors, which differ between machines

    def ask() -> Episodes | None:
        # Always on the CPU, since a GPU would draw other layouts from the same seed.
        with torch.device("cpu"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            world, play_world = make_world(B)
            if isinstance(world, Outside):
                return None
            actions = fixed_numbers(len(world.names), max(world.action_sizes), B)
            return play_world(lambda _: actions)

    episodes, again = ask(), ask()
    if episodes is None or again is None:
        return {}
    if not (torch.equal(episodes.obs, again.obs) and torch.equal(episodes.rewards, again.rewards)):
        return {}  # it has a source of chance beside torch's, so its answers tell nothing of its code
    return {
        "world's physics": episodes.obs[:, :STEPS],
        "world's rewards": episodes.rewards[:, :STEPS],
        "world's time limit": episodes.acted.sum((1, 2)),
    }


def fixed_numbers(*shape: int) -> Tensor:
    """Numbers in [-1, 1] that look random, and are the same on every machine. Probes use them (runlog.py, part 3)."""
    count = torch.arange(math.prod(shape), device="cpu")
    scrambled = (count * count * 7919 + count * 104_729) % 2003
    return (scrambled / 1001 - 1).view(shape).to(torch.get_default_device())


# 3. IA-MARL's scenarios


class SpeakerListener:
    """Each speaker sees which of 2 + pairs landmarks is the goal and cannot move; its listener moves and cannot see it.

    Agents are the speakers, then the listeners. A speaker's action is its message, one number per landmark, heard on
    the next step by its own listener alone. A listener's is its force, two numbers in [-1, 1]. Both earn -d^2, where d
    is the listener's distance to the goal.
    """

    def __init__(self, batch: int, num_pairs: int = 1, position_first: bool = False) -> None:
        self.batch = batch
        self.pairs = num_pairs
        self.position_first = position_first
        self.colours = num_pairs + 2  # one for each landmark
        self.listener_obs_size = 2 + 2 * self.colours + self.colours  # its velocity, the landmarks, the message

        self.names = [f"speaker_{k}" for k in range(num_pairs)] + [f"listener_{k}" for k in range(num_pairs)]
        self.obs_sizes = [self.colours] * num_pairs + [self.listener_obs_size] * num_pairs
        self.action_sizes = [self.colours] * num_pairs + [2] * num_pairs
        self.discrete = [False] * len(self.names)

    def reset(self) -> Annotated[Tensor, "N O B"]:
        target = torch.randint(self.colours, (self.pairs, self.batch))
        listeners = uniform(self.pairs, 1, self.batch)
        landmarks = uniform(self.colours, 1, self.batch)
        return self.place(listeners, landmarks, target)

    def place(self, listeners: Tensor, landmarks: Tensor, target: Annotated[Tensor, "pairs B"]) -> Tensor:
        """Start an episode from a given layout. `target` is the number of each pair's landmark."""
        self.pos = listeners
        self.vel = torch.zeros_like(listeners)
        self.landmarks = landmarks
        self.goal = pick(landmarks, target)  # (pairs, 2, B)

        # As in MPE, a colour is 0.65 in its own channel and 0.15 in the others.
        is_target = target[:, None] == torch.arange(self.colours)[:, None]  # (pairs, colours, B)
        colour = 0.15 + 0.5 * is_target
        padding = torch.zeros(self.pairs, self.listener_obs_size - self.colours, colour.shape[-1])
        self.speaker_obs = torch.cat([colour, padding], 1)
        return self.observe(message=torch.zeros_like(colour))

    def observe(self, message: Annotated[Tensor, "pairs colours B"]) -> Annotated[Tensor, "N O B"]:
        to_landmarks = self.landmarks - self.pos[:, None]  # (pairs, colours, 2, B)
        listener_obs = torch.cat([self.vel, to_landmarks.flatten(1, 2), message], 1)
        return torch.cat([self.speaker_obs, listener_obs])

    def step(self, actions: Annotated[Tensor, "N A B"]) -> tuple[Tensor, Annotated[Tensor, "N B"]]:
        message = actions[: self.pairs]
        force = 5 * actions[self.pairs :, :2]
        self.pos, self.vel = move(self.pos, self.vel, force, None, self.position_first)
        reward = -(self.pos - self.goal).square().sum(1)  # (pairs, B)
        return self.observe(message), torch.cat([reward, reward])

    def script(self, told: bool) -> Annotated[Tensor, "N A B"]:
        """Two yardsticks: drive to the goal, or, ignoring messages, to the landmarks' centre, the best guess for -d^2."""
        aim = self.goal if told else self.landmarks.mean(0)
        force = (20 * (aim - self.pos) - 2 * self.vel).clamp(-1, 1)  # full force, braking just in time
        actions = force.new_zeros(len(self.names), self.colours, force.shape[-1])
        actions[self.pairs :, :2] = force
        return actions

    def scores(self, contest: Contest) -> Scores:
        return {"return": contest.returns(contest.ours).mean(1)}

    def yardsticks(self, contest: Contest) -> Scores:
        return {
            "random_actions": contest.returns(contest.random).mean(1),
            "listener_ignoring_messages": contest.returns(lambda _: self.script(told=False)).mean(1),
            "listener_told_the_goal": contest.returns(lambda _: self.script(told=True)).mean(1),
        }


class Tag:
    """Slow predators chase one fast prey, the last agent, around two solid landmarks. Actions are forces in [-1, 1]^2.

    Each touch between a predator and the prey pays every predator 10, and costs the prey 10.
    """

    PREY = -1  # its place among the agents
    LANDMARKS = 2

    def __init__(self, batch: int, num_predators: int = 3, position_first: bool = False) -> None:
        self.batch = batch
        self.position_first = position_first
        n = num_predators

        self.names = [f"predator_{k}" for k in range(n)] + ["prey_0"]
        self.obs_sizes = [10 + 2 * n] * n + [8 + 2 * n]  # see `observe`
        self.action_sizes = [2] * (n + 1)
        self.discrete = [False] * (n + 1)

        self.gain = torch.tensor([3.0] * n + [4.0])[:, None, None]  # the force of a full action
        self.top_speed = torch.tensor([1.0] * n + [1.3])[:, None]
        self.is_predator = (torch.arange(n + 1) < n)[:, None, None]

        # Bodies are the landmarks, then the agents. Row i of `others` lists the V bodies that are not agent i.
        self.radii = torch.tensor([0.2] * self.LANDMARKS + [0.075] * n + [0.05])
        own_body = self.LANDMARKS + torch.arange(n + 1)[:, None]
        place = torch.arange(self.LANDMARKS + n)
        self.others = place + (place >= own_body)  # (N, V): 0, 1, 2, ..., and from its own number on, one more
        self.reach = (self.radii[own_body] + self.radii[self.others])[..., None]  # the distance at which they touch

    def reset(self) -> Annotated[Tensor, "N O B"]:
        agents = uniform(len(self.names), 1, self.batch)
        landmarks = uniform(self.LANDMARKS, 0.9, self.batch)
        return self.place(agents, landmarks)

    def place(self, agents: Tensor, landmarks: Tensor) -> Tensor:
        """Start an episode from a given layout."""
        self.pos = agents
        self.vel = torch.zeros_like(agents)
        self.landmarks = landmarks
        return self.observe()

    def observe(self) -> Annotated[Tensor, "N O B"]:
        """Own velocity and position, the way to every other body and, for a predator, the prey's velocity."""
        bodies = torch.cat([self.landmarks, self.pos])
        others = bodies.index_select(0, self.others.flatten()).unflatten(0, self.others.shape)
        self.offset = others - self.pos[:, None]  # (N, V, 2, B); the next step's contact forces reuse it
        self.distance = length(self.offset)
        prey_velocity = self.vel[self.PREY] * self.is_predator
        return torch.cat([self.vel, self.pos, self.offset.flatten(1, 2), prey_velocity], 1)

    def step(self, actions: Annotated[Tensor, "N 2 B"]) -> tuple[Tensor, Annotated[Tensor, "N B"]]:
        force = contact_force(self.offset, self.distance, self.reach)
        force.addcmul_(self.gain, actions)  # force += gain * action
        self.pos, self.vel = move(self.pos, self.vel, force, self.top_speed, self.position_first)
        obs = self.observe()

        predators = slice(self.LANDMARKS, None)  # among the bodies that the prey sees
        touching = self.distance[self.PREY, predators] < self.reach[self.PREY, predators]
        catches = 10.0 * touching.sum(0, keepdim=True)  # (1, B)

        # There are no walls, so the prey is fined for leaving the square: gently from 0.9, and steeply from 1.
        x = self.pos[self.PREY].abs()
        gently = 10 * (x - 0.9).relu()
        steeply = (2 * x - 2).exp().clamp(max=10)
        fine = torch.where(x < 1, gently, steeply).sum(0)

        return obs, torch.cat([catches.expand(len(self.names) - 1, -1), -catches - fine])

    def chase(self, contest: Contest, predators: list[Policy], prey: list[Policy]) -> Annotated[Tensor, "S N"]:
        """The mean returns when each of the first policies moves the predators against each of the second's prey."""
        returns = [contest.returns(sides(hunters, hunted)) for hunters in predators for hunted in prey]
        return torch.stack(returns).mean(0)

    def scores(self, contest: Contest) -> Scores:
        if contest.opponents:
            # Both sides learn, so self-play cannot tell a better predator from a worse prey. Fixed opponents can.
            as_predators = self.chase(contest, [contest.ours], contest.opponents)[:, : self.PREY]
            as_prey = self.chase(contest, contest.opponents, [contest.ours])[:, self.PREY :]
            ours = torch.cat([as_predators, as_prey], 1)
        else:
            ours = contest.returns(contest.ours)
        return {
            "return": ours.mean(1),
            "predator_return": ours[:, 0],  # all predators earn the same, so the first speaks for them
            "prey_return": ours[:, self.PREY],
            "predator_return_vs_random_prey": self.chase(contest, [contest.ours], [contest.random])[:, 0],
        }

    def yardsticks(self, contest: Contest) -> Scores:
        found = {"random_predators_vs_random_prey": contest.returns(contest.random)[:, 0]}
        if contest.opponents:
            found["random_predators_vs_fixed_prey"] = self.chase(contest, [contest.random], contest.opponents)[:, 0]
        return found


def sides(predators: Policy, prey: Policy) -> Policy:
    """A policy for tag in which one policy moves the predators, and another the prey."""
    return lambda obs: torch.cat([predators(obs)[: Tag.PREY], prey(obs)[Tag.PREY :]])


def pool_file(num_predators: int) -> Path:
    """Where the project keeps tag's fixed opponents. reproduce/make_pool.py trains them."""
    return Path(__file__).parent / "tag_pool" / f"tag{num_predators}.pt"


def load_pool(num_predators: int) -> list[Policy]:
    """Those opponents, on the CPU. They share no code with the learner, so no edit to that can change them."""

    def act(weights: dict[str, Tensor], obs: Annotated[Tensor, "N O B"]) -> Annotated[Tensor, "N 2 B"]:
        x = ((obs - weights["mean"]) / weights["deviation"]).clamp(-10, 10)
        x = torch.baddbmm(weights["b1"], weights["w1"], x).relu()  # b + W x, with a network for each agent
        x = torch.baddbmm(weights["b2"], weights["w2"], x).relu()
        return torch.baddbmm(weights["b3"], weights["w3"], x).tanh()

    path = pool_file(num_predators)
    if not path.is_file():
        raise UserError(f"There is no pool {path}. Copy the project's tag_pool folder, which has 3, 4 and 5 predators.")
    members = torch.load(path, map_location="cpu", weights_only=True)
    return [functools.partial(act, {name: x.float() for name, x in member.items()}) for member in members]


# 4. InforMARL's scenarios

TASKS = ("target", "coverage", "formation", "line")
ABSENT = 1e4  # both coordinates of an obstacle that an episode does not have
CONTACT = 0.1  # every entity is a disc of radius 0.05, so two touch at this distance
ON_GOAL = 0.05  # an agent this near to its place has arrived
MOVES = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))  # the five actions; the force is 5 times this
CANDIDATES = 32  # in a crowd, only this many nearest entities can be touched or sensed


class Scene(NamedTuple):
    pos: Annotated[Tensor, "N 2 B"]
    vel: Annotated[Tensor, "N 2 B"]
    landmarks: Annotated[Tensor, "L 2 B"]  # the N goals; or Formation's centre; or Line's two ends
    obstacles: Annotated[Tensor, "M 2 B"]


def pick(x: Annotated[Tensor, "V 2 B"], index: Annotated[Tensor, "... B"]) -> Annotated[Tensor, "... 2 B"]:
    """x[index], with an index of its own in each world."""
    both_coordinates = index.flatten(0, -2)[:, None].expand(-1, 2, -1)
    return x.gather(0, both_coordinates).unflatten(0, index.shape[:-1])


def around(pos: Annotated[Tensor, "N 2 B"], points: Annotated[Tensor, "V 2 B"]) -> tuple[Tensor, Tensor, Tensor]:
    """The C points worth a look from each position: index (N, C, B), offset (N, C, 2, B) and distance (N, C, B).

    Usually that is all of them. In a crowd a k-d tree first picks the nearest, so the cost per agent stays flat.
    """
    N, _, B = pos.shape
    V = len(points)
    if V <= 2 * CANDIDATES:
        index = torch.arange(V, device=pos.device)[:, None].expand(N, V, B)
        offset = points - pos[:, None]
    else:
        from scipy.spatial import KDTree

        per_world = []
        for here, there in zip(pos.movedim(2, 0).numpy(force=True), points.movedim(2, 0).numpy(force=True), strict=True):
            _, closest = KDTree(there).query(here, CANDIDATES)
            per_world.append(torch.as_tensor(closest, device=pos.device))
        index = torch.stack(per_world, 2)
        offset = pick(points, index) - pos[:, None]
    return index, offset, length(offset)


def nearest(pos: Tensor, points: Tensor, count: int, skip_self: bool = False) -> tuple[Tensor, Tensor]:
    """Index and distance, each (N, count or fewer, B), of the nearest points, nearest first.

    With `skip_self`, the first N points are the agents themselves, and none counts as its own neighbour.
    """
    index, _, distance = around(pos, points)
    available = index.shape[1]
    if skip_self:  # by index and not by distance: two agents on one spot still sense each other
        is_self = index == torch.arange(len(pos), device=pos.device)[:, None, None]
        distance.masked_fill_(is_self, torch.inf)
        available -= 1
    distance, order = distance.topk(min(count, available), 1, largest=False)
    return index.gather(1, order), distance


def match(cost: Annotated[Tensor, "B rows columns"]) -> Annotated[Tensor, "B rows"]:
    """The Hungarian assignment: a column for each row, each used once, at the least total cost."""
    import numpy as np
    from scipy.optimize import linear_sum_assignment

    # Convert them all at once, or scipy would convert each one, which takes as long as solving it.
    matrices = cost.double().contiguous().numpy(force=True)
    chosen = np.concatenate([columns for _, columns in map(linear_sum_assignment, matrices)])
    return torch.as_tensor(chosen, device=cost.device).view(len(cost), -1)


def least_bearing(offsets: Annotated[Tensor, "... N 2 B"]) -> Annotated[Tensor, "... 1 B"]:
    """The least angle, anticlockwise from the x axis, of the agents round a centre. Formation's polygon has a corner there."""
    dx, dy = offsets.unbind(-2)
    bearings = dy.atan2(dx) % math.tau
    return bearings.amin(-2, keepdim=True)


def slots(task: str, landmarks: Tensor, count: int, size: float, turn: Tensor | float = 0.0) -> Annotated[Tensor, "count 2 B"]:
    """The places to fill: the goals; a regular polygon round the centre, turned by `turn`; or a line from end to end."""
    if task == "formation":
        angle = turn + torch.arange(count, device=landmarks.device)[:, None] * (math.tau / count)
        direction = torch.stack([angle.cos(), angle.sin()], -2)
        return landmarks + 0.5 * size * direction
    if task == "line":
        start, end = landmarks[:1], landmarks[1:]
        return torch.lerp(start, end, torch.linspace(0, 1, count, device=landmarks.device)[:, None, None])
    return landmarks


def scatter(
    draw: Callable[[], Annotated[Tensor, "N 2 B"]], keep_off: Annotated[Tensor, "M 2 B"], apart: bool = True
) -> Tensor:
    """Draw points, and draw again each that touches `keep_off` or, if they must be `apart`, one placed before it."""
    points = draw()
    N = len(points)
    rank = torch.arange(N)[:, None, None]
    placed = torch.zeros_like(points[:, 0], dtype=torch.bool)  # (N, B)
    for _ in range(2000):
        index, _, distance = around(points, torch.cat([points, keep_off]))
        must_avoid = index >= N
        if apart:  # of two new points that touch, the one of lower rank may stay
            already_placed = placed.gather(0, index.clamp(max=N - 1).flatten(0, 1)).view(index.shape)
            must_avoid = must_avoid | already_placed | (index < rank)
        clashes = ((distance < CONTACT) & must_avoid).any(1)
        placed |= ~clashes
        if placed.all():
            return points
        points = points.where(placed[:, None], draw())
    raise UserError("There is no room left in the arena. Raise --arena-size, or lower --num-agents or --num-obstacles.")


class Navigation:
    """N agents reach N places in 25 steps without touching each other or an obstacle (docs/environments.md).

    Target: agent i owns goal i. In Coverage, Formation and Line any agent may take any place; they are matched anew
    on each step, for the reward and the metrics only. Agent i's own reward is +5 on its place and minus the distance
    otherwise, -5 for each agent that it touches, and -5 if it touches any obstacle. The team is paid the sum.
    """

    def __init__(
        self,
        batch: int,
        task: str = "target",
        num_agents: int = 3,
        num_obstacles: int = 3,
        random_obstacles: bool = False,  # each episode has from 0 to num_obstacles
        arena_size: float = 1.0,  # agents start in [-arena_size, arena_size]^2; there are no walls
    ) -> None:
        if task not in TASKS or num_agents < 1 or num_obstacles < 0 or not 0.25 <= arena_size <= 1000:
            raise UserError(
                f"Navigation needs a task from {TASKS}, an agent, 0 or more obstacles and an arena of 0.25 to 1000."
            )

        # Random placement slows sharply as discs come to cover a third of the area where goals are drawn.
        needed = math.sqrt((num_agents + num_obstacles) / 90)
        # Agents on neighbouring places must not touch.
        if task == "formation" and num_agents > 1:
            needed = max(needed, CONTACT / math.sin(math.pi / num_agents))
        if task == "line":
            needed = max(needed, CONTACT * (num_agents - 1) / 1.25)
        if needed > arena_size:
            raise UserError(
                f"{num_agents} agents and {num_obstacles} obstacles do not fit a {task} arena of size {arena_size:g}. "
                f"Pass --arena-size {math.ceil(10 * needed) / 10:g} or more."
            )

        self.batch = batch
        self.task = task
        self.size = arena_size
        self.num_agents = num_agents
        self.num_obstacles = num_obstacles
        self.random_obstacles = random_obstacles
        self.names = [f"agent_{k}" for k in range(num_agents)]
        self.forces = 5.0 * torch.tensor(MOVES)  # (5, 2)

    def reset(self) -> Scene:
        N, M, B = self.num_agents, self.num_obstacles, self.batch
        size = self.size
        tile = min(size, 1)  # half the width of a standard arena, or of this one if it is smaller

        # Formation's and Line's landmarks come first, so that obstacles can keep clear of their places.
        landmarks = keep_off = torch.zeros(0, 2, B)
        if self.task == "formation":
            landmarks = uniform(1, 0.5 * size, B)
            keep_off = slots(self.task, landmarks, 60 * math.ceil(size), size)  # the whole ring: it may take any turn
        if self.task == "line":
            landmarks = self.draw_line()
            keep_off = slots(self.task, landmarks, N, size)

        obstacles = torch.zeros(0, 2, B)
        if M > 0:
            obstacles = scatter(lambda: uniform(M, size - 0.2 * tile, B), keep_off, apart=False)
        if self.random_obstacles:  # the absent ones wait far outside, so that shapes stay fixed
            count = torch.randint(M + 1, (B,))
            obstacles = obstacles.where(torch.arange(M)[:, None, None] < count, ABSENT)

        agents = scatter(lambda: uniform(N, size, B), obstacles)

        if self.task in ("target", "coverage"):
            # In a large arena each agent starts at a random spot of a standard-sized square of its own, where its goal
            # is drawn, so goals are as near as in training. In a standard arena that is the official rule.
            centres: Tensor | float = 0.0
            if size > 1:
                centres = (agents + uniform(N, 1, B)).clamp(1 - size, size - 1)
            landmarks = scatter(lambda: centres + uniform(N, 0.8 * tile, B), obstacles)
        return self.place(agents, landmarks, obstacles)

    def draw_line(self) -> Annotated[Tensor, "2 2 B"]:
        """Line's two ends. From a random bearing, turn by 5 degrees at a time until the far end lies in the arena."""
        start = uniform(1, 0.25 * self.size, self.batch)
        first_bearing = 2 * math.pi * torch.rand(self.batch)
        bearings = first_bearing + torch.arange(72)[:, None] * math.radians(5)
        ends = start + 1.25 * self.size * torch.stack([bearings.cos(), bearings.sin()], 1)  # (72, 2, B)
        inside = ends.abs().amax(1) < self.size
        first_inside = inside.int().argmax(0, keepdim=True)
        return torch.cat([start, pick(ends, first_inside)])

    def place(self, agents: Tensor, landmarks: Tensor, obstacles: Tensor) -> Scene:
        """Start an episode from a given layout."""
        self.scene = Scene(agents, torch.zeros_like(agents), landmarks, obstacles)
        self.time = 0
        self.assigned = torch.arange(len(agents))[:, None].expand(-1, self.batch)  # each agent's place; fixed in Target

        # What the metrics count over the episode, each (N, B).
        self.returns = torch.zeros(agents[:, 0].shape)
        self.collisions = torch.zeros_like(self.returns)
        self.first_arrival = torch.full_like(self.returns, EPISODE_LENGTH)
        self.filled = torch.zeros_like(self.returns, dtype=torch.bool)  # the places that have been reached in time
        self.survey()
        return self.scene

    def survey(self) -> None:
        """From the present positions: the contact forces, who touches what, and each agent's place."""
        pos, _, landmarks, obstacles = self.scene
        N = len(pos)
        index, offset, distance = around(pos, torch.cat([pos, obstacles]))
        self.push = contact_force(offset, distance, CONTACT)

        touching = distance < CONTACT
        other_agents = (touching & (index < N)).sum(1) - 1  # each agent touches itself, which is no collision
        any_obstacle = (touching & (index >= N)).any(1)
        self.touches = other_agents + any_obstacle

        if self.task == "target":
            self.goal = landmarks
        else:
            places = slots(self.task, landmarks, N, self.size, least_bearing(pos - landmarks[0]))
            cost = length(places - pos[:, None])  # (N agents, N places, B)
            self.assigned = match(cost.movedim(2, 0)).T
            self.goal = pick(places, self.assigned)
        self.to_go = length(self.goal - pos)

    def step(self, actions: Annotated[Tensor, "N B"]) -> tuple[Scene, Annotated[Tensor, "N B"]]:
        """Returns the new scene and each agent's own term of the team reward."""
        force = self.forces[actions].mT + self.push
        pos, vel = move(self.scene.pos, self.scene.vel, force, top_speed=2.0)
        self.scene = self.scene._replace(pos=pos, vel=vel)
        self.time += 1
        self.survey()

        there = self.to_go < ON_GOAL
        reward = torch.where(there, 5.0, -self.to_go) - 5 * self.touches

        self.returns += reward
        self.collisions += self.touches
        if self.time < EPISODE_LENGTH:  # officially, a first touch on the very last step is too late
            self.first_arrival.clamp_(max=torch.where(there, self.time, EPISODE_LENGTH))
            self.filled |= torch.zeros_like(there).scatter_(0, self.assigned, there)
        return self.scene, reward

    def metrics(self) -> dict[str, Annotated[Tensor, "B"]]:
        """The official metrics of a finished episode, and stricter ones. Taking turns on one place is no success."""
        arrived = self.first_arrival < EPISODE_LENGTH
        return {
            "return": self.returns.mean(0),
            "completion_time": self.first_arrival.mean(0) / EPISODE_LENGTH,
            "collisions_per_agent": self.collisions.mean(0),
            "success_rate": (arrived & self.filled).all(0).float(),
            "settled_rate": (self.to_go < ON_GOAL).all(0).float(),
            "arrival_rate": arrived.float().mean(0),
            "safe_arrival_rate": (arrived & (self.collisions == 0)).float().mean(0),
        }

    def script(self, goal: Tensor | None = None) -> Annotated[Tensor, "N B"]:
        """A yardstick that is told its place and ignores everyone: the first move of the best of all 125 three-step plans."""
        if goal is None:
            goal = self.goal
        # The first axis counts plans: 1 at first, then 5, 25 and 125. Positions are measured from the goal.
        pos = (self.scene.pos - goal)[None]
        vel = self.scene.vel[None]
        score = torch.zeros(1, 1, 1)
        for _ in range(3):  # each round puts every plan so far through each of the five moves
            force = self.forces.repeat(len(pos), 1).repeat_interleave(self.num_agents, 0)[..., None]
            pos = pos.repeat_interleave(len(MOVES), 0)
            vel = vel.repeat_interleave(len(MOVES), 0)
            score = score.repeat_interleave(len(MOVES), 0)
            new_pos, new_vel = move(pos.flatten(0, 1), vel.flatten(0, 1), force, top_speed=None)
            pos = new_pos.view_as(pos)
            vel = new_vel.view_as(vel)
            score = score + 5 * (length(pos) < ON_GOAL) - length(pos)
        best_plan = score.max(0).indices
        return best_plan // len(MOVES) ** 2  # a plan's number has its three moves as digits


def known_goals(scene: Scene, task: str) -> Annotated[Tensor, "N 2or4 B"]:
    """What an agent is told of its goal: its own (Target), the nearest (Coverage), or where the landmarks are."""
    N = len(scene.pos)
    if task == "target":
        return scene.landmarks[:N]
    if task == "coverage":
        index, _ = nearest(scene.pos, scene.landmarks, 1)
        return pick(scene.landmarks, index[:, 0])
    return scene.landmarks.flatten(0, 1).expand(N, -1, -1)


def local_observation(scene: Scene, task: str) -> Annotated[Tensor, "N 6or8 B"]:
    """The slides' o_i: velocity, position, and the way to each goal that the agent is told of."""
    goals = known_goals(scene, task).unflatten(1, (-1, 2))
    to_goals = goals - scene.pos[:, None]
    return torch.cat([scene.vel, scene.pos, to_goals.flatten(1, 2)], 1)


# 5. The link
#
# Agents always act on their true observations. What gets lost is an agent's *record* of a step, tau = (o, a, r), on its
# way to the learner. The IA-MARL paper's mask m_{i,t} is 1 if agent i's record of step t arrived.

PARTS = ("observation", "action", "reward")
LARGEST_TRACE = 5_000_000  # rows


@dataclass
class LossArgs:
    """The flags that say what gets lost. Every training script has them."""

    p_missing: float = 0.0
    """the probability that an agent's record of a step (observation, action, reward) is lost"""
    p_missing_per_agent: tuple[float, ...] = ()
    """one probability for each agent, in place of --p-missing"""
    burst_length: float | None = None
    """lose records in bursts of this mean length (default: independently)"""
    loss_trace: str | None = None
    """replay a measured link in place of --p-missing: a table with the columns step, agent and arrived"""
    loss_pattern: Annotated[str | None, tyro.conf.Suppress] = None
    """no flag: the content of --loss-trace, which a run stores so that it needs the file only once"""
    lose: Literal["record", "observation", "action", "reward"] = "record"
    """the part of a record that gets lost"""
    update_rule: Literal["masked", "all", "drop"] = "masked"
    """learn from steps where the agent's own data arrived (IA-MARL's Eq. 15), from all, or from complete ones (Eq. 17)"""

    @property
    def lossy(self) -> bool:
        return self.p_missing != 0 or any(self.p_missing_per_agent) or self.loss_trace is not None


def read_trace(path: str | Path) -> str:
    """Read a table of step, agent and arrived, however a spreadsheet saved it. Returns it packed, for `Link`."""

    def fault(cause: str) -> UserError:
        return UserError(f"The loss trace {path} {cause}")

    try:
        content = Path(path).expanduser().read_bytes()
        is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # Excel's "Unicode text"
        lines = content.decode("utf-16" if is_utf16 else "utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise fault("is not UTF-8 text. Save it as CSV UTF-8.") from None
    except OSError as error:
        raise fault(f"cannot be read: {error.strerror}. Check the path.") from None
    if len(lines) > LARGEST_TRACE + 1:
        raise fault(f"has more than {LARGEST_TRACE:,} rows. Keep a part of it.")

    # The header is the first line that names the three columns, and it shows which separator the file has.
    columns = ("step", "agent", "arrived")
    headers = (
        (number, separator, names)
        for number, line in enumerate(lines[:100], 1)
        for separator in ",;\t| "
        if set(names := split_cells(line.lower(), separator)) >= set(columns)
    )
    header_line, separator, names = next(headers, (0, "", []))
    if any(names.count(name) != 1 for name in columns):
        raise fault("needs a header line that names the columns step, agent and arrived, each once.")

    arrivals: dict[str, dict[int, str]] = {}  # for each agent and step, "1" or "0"
    spellings = {"1": "1", "true": "1", "yes": "1", "0": "0", "false": "0", "no": "0"}
    for number, line in enumerate(lines[header_line:], header_line + 1):
        cells = split_cells(line.lower(), separator)
        if not any(cells):
            continue
        row = dict(zip(names, cells, strict=False))
        step, agent, arrived = (without_decimals(row.get(name, "")) for name in columns)
        if not step.isdecimal() or not agent or arrived not in spellings or any(cells[len(names) :]):
            raise fault(f"has {line[:60]!r} in line {number}. A row needs a whole step, an agent, and 1, 0, TRUE or FALSE.")
        agent = str(int(agent)) if agent.isdecimal() else agent
        if int(step) in arrivals.setdefault(agent, {}):
            raise fault(f"has a duplicate in line {number}: step {step} of agent {agent} came before. Keep one of them.")
        arrivals[agent][int(step)] = spellings[arrived]
    if not arrivals:
        raise fault("has no rows under its header.")

    steps = range(min(map(min, arrivals.values())), max(map(max, arrivals.values())) + 1)
    for agent, of_agent in arrivals.items():
        if len(of_agent) < len(steps):
            missing = next(step for step in steps if step not in of_agent)
            raise fault(f"has a gap: no row for step {missing} of agent {agent}. Give a lost record a row with arrived 0.")
    pattern = {agent: "".join(of_agent[step] for step in steps) for agent, of_agent in arrivals.items()}
    return base64.b64encode(zlib.compress(json.dumps(pattern, sort_keys=True).encode())).decode()


def split_cells(line: str, separator: str) -> list[str]:
    cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]


def without_decimals(cell: str) -> str:
    """A spreadsheet or pandas may write 7 as 7.0 or 7,00. 7.000 could mean seven thousand, so it stays as it is."""
    whole, _, decimals = cell.replace(",", ".").partition(".")
    return whole if whole.isdecimal() and decimals in ("0", "00") else cell


def unpack_trace(packed: str, names: Sequence[str]) -> Annotated[Tensor, "steps N"]:
    """Whether each agent's record is lost. A trace's agents are ours by name or, if they are numbers, in rising order."""
    pattern = json.loads(zlib.decompress(base64.b64decode(packed)))
    labels = [name.lower() for name in names]
    if len(pattern) < len(names):
        raise UserError(f"The loss trace has too few agents: {len(pattern)}, where this world has {len(names)}. Add more.")
    if not all(label in pattern for label in labels):
        stems = {label.rstrip("0123456789") for label in pattern}  # "" for 0, 1, 2, and "node" for node0, node1
        stem = stems.pop()
        if stems or stem in pattern or any(label in pattern for label in labels):  # some names match, and some do not
            raise UserError(f"The loss trace's agents must be numbered, or have this world's names: {', '.join(names)}.")
        labels = sorted(pattern, key=lambda label: int(label.removeprefix(stem)))[: len(names)]
    return torch.tensor([[mark == "0" for mark in pattern[label]] for label in labels]).T.contiguous()


class Link:
    """Decides which records are lost, in one of three ways.

    - Independently, with probability p_i for agent i, as in the paper.
    - In bursts, after Gilbert and Elliott: a two-state chain per agent that leaves a burst with probability 1 / length,
      and enters one just often enough to lose the share p_i overall. Each episode starts from the chain's steady state.
    - As a measured `trace` did. Each episode replays one stretch of it, the same for all agents, so that bursts and
      shared outages survive.

    `part` says what goes missing: the whole record, or only its observation, action or reward (the paper's footnote 1).
    """

    def __init__(
        self,
        rates: list[float],
        burst_length: float | None = None,
        part: str = "record",
        trace: Annotated[Tensor, "steps N"] | None = None,
    ) -> None:
        for p in rates:
            if not 0 <= p < 1:
                raise UserError(f"--p-missing is a probability in [0, 1), not {p}. For 20% loss, pass 0.2.")
        if trace is not None and (max(rates) > 0 or burst_length is not None):
            raise UserError("--loss-trace says all that is lost. Leave out --p-missing and --burst-length.")
        self.part = part
        self.trace = trace
        self.lossy = max(rates) > 0 if trace is None else bool(trace.any())

        self.rate = torch.tensor(rates)  # P(lost)
        self.enter = self.rate  # P(lost | the last record arrived)
        self.stay = self.rate  # P(lost | the last record was lost)
        if burst_length is not None:
            shortest = max(1, max(rates) / (1 - max(rates)))  # below this, `enter` would pass 1
            if not shortest - 1e-9 <= burst_length < math.inf:
                raise UserError(f"To lose {max(rates):.0%} of records, --burst-length must be at least {shortest:.3g}.")
            self.enter = self.rate / (1 - self.rate) / burst_length
            self.stay = (self.rate > 0) * (1 - 1 / burst_length)

    @staticmethod
    def from_flags(args: LossArgs, names: Sequence[str], episode_length: int = EPISODE_LENGTH) -> Link:
        rates = list(args.p_missing_per_agent) or [args.p_missing] * len(names)
        if len(rates) != len(names) or (args.p_missing_per_agent and args.p_missing):
            raise UserError(f"--p-missing-per-agent takes {len(names)} values here, one per agent, and replaces --p-missing.")
        trace = None
        if args.loss_trace is not None:
            trace = unpack_trace(args.loss_pattern or read_trace(args.loss_trace), names)
        link = Link(rates, args.burst_length, args.lose, trace)
        link.require_steps(episode_length)
        return link

    def require_steps(self, steps: int) -> None:
        if self.trace is not None and len(self.trace) < steps:
            raise UserError(f"The loss trace is shorter than an episode: {len(self.trace)} steps, not {steps}. Give more.")

    def advance(self, lost: Tensor | None, draw: Annotated[Tensor, "... N"]) -> Tensor:
        """Who loses this step's record, given who lost the last one (None at an episode's start) and U(0, 1) draws."""
        if lost is None:
            return draw < self.rate
        return draw < torch.where(lost, self.stay, self.enter)

    def arrivals(self, acted: Annotated[Tensor, "B T+1 N"]) -> Annotated[Tensor, "B T+1 N"]:
        """The paper's m, for B episodes."""
        if not self.lossy:
            return torch.ones_like(acted)
        B, rows, _ = acted.shape
        if self.trace is None:
            steps: list[Tensor] = []
            for draw in torch.rand(acted.shape).unbind(1):
                steps.append(self.advance(steps[-1] if steps else None, draw))
            lost = torch.stack(steps, 1)
        else:
            T = rows - 1
            self.require_steps(T)
            start = torch.randint(len(self.trace) - T + 1, (B, 1))
            lost = self.trace[start + torch.arange(rows).clamp(max=T - 1)]

        lost = lost & acted  # an absent agent has nothing to lose
        # An agent's final observation travels in its last record, so the row after its last step shares that step's fate.
        lost_before = lost.roll(1, 1)  # nobody acts in the last row, so nothing wraps around
        return ~torch.where(acted, lost, lost_before)

    def loses(self, part: str) -> bool:
        return self.part in ("record", part)

    def usable(self, arrived: Annotated[Tensor, "B T+1 N"], acted: Tensor, rule: str) -> Annotated[Tensor, "B T+1 N"]:
        """The steps that each agent may learn from."""
        if rule == "all":  # the paper's simple-IA-MARL
            return acted
        if self.loses("observation"):  # step t needs o_{t+1}, but never the next action or reward
            arrived = arrived & arrived.roll(-1, 1)
        if rule == "masked":  # Eq. 15: m_{i,t} m_{i,t+1} = 1
            return acted & arrived
        return acted & arrived.all(2, keepdim=True)  # drop: the same for every agent at once

    def usable_share(self, rule: str) -> Annotated[Tensor, "N"]:
        """The chance that a step is usable for each agent."""
        if self.trace is not None:  # count it, since a real link's losses are not independent
            arrived = ~self.trace[None]
            usable = self.usable(arrived, torch.ones_like(arrived), rule)
            return usable[0, :-1].double().mean(0)  # the trace's last step has no next one
        if rule == "all":
            return torch.ones_like(self.rate.double())
        share = 1 - self.rate.double()
        if self.loses("observation"):
            share = share * (1 - self.enter.double())  # Eq. 16: (1 - p)^2, for independent losses
        if rule == "drop":
            share = share.prod().expand_as(share)  # Eq. 17
        return share


def padding_mask(sizes: list[int]) -> Annotated[Tensor, "N largest"]:
    """True for each agent's real numbers, and False for the padding that makes all agents the same size."""
    return torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]


def one_hot_masks(action_sizes: list[int], discrete: Sequence[bool | list[int]]) -> Annotated[Tensor, "choices N A"]:
    """Entry [k, i] is True where agent i's action holds its k-th one-hot."""
    sizes = []  # of each agent's one-hots
    for size, kind in zip(action_sizes, discrete, strict=True):
        sizes.append([size] if kind is True else kind or [])
    masks = torch.zeros(max(map(len, sizes)), len(sizes), max(action_sizes), dtype=torch.bool)
    for agent, of_agent in enumerate(sizes):
        start = 0
        for k, size in enumerate(of_agent):
            masks[k, agent, start : start + size] = True
            start += size
    return masks


class Records:
    """How a learner lays records out for an imputer: as a table with a row for each step, and C columns.

    The columns are every agent's observation, then every agent's action, then every agent's reward, without padding.
    """

    def __init__(self, obs_sizes: list[int], action_sizes: list[int]) -> None:
        self.agents = N = len(obs_sizes)
        masks = [padding_mask(obs_sizes), padding_mask(action_sizes), padding_mask([1] * N)]
        self.padded_widths = [mask.numel() for mask in masks]
        is_real = torch.cat([mask.flatten() for mask in masks])
        owners = torch.cat([torch.arange(N).repeat_interleave(mask.shape[1]) for mask in masks])
        parts = torch.cat([torch.full((mask.numel(),), k) for k, mask in enumerate(masks)])

        self.columns = is_real.nonzero().flatten()  # (C,) each column's place in a padded row
        self.owner = owners[is_real]  # (C,) the agent that it belongs to
        self.is_part = {name: parts[is_real] == k for k, name in enumerate(PARTS)}  # (C,) each

    def pack(
        self, obs: Annotated[Tensor, "... N O"], actions: Annotated[Tensor, "... N A"], rewards: Annotated[Tensor, "... N"]
    ) -> Annotated[Tensor, "... C"]:
        padded = torch.cat([obs.flatten(-2), actions.flatten(-2), rewards], -1)
        return padded[..., self.columns]

    def unpack(self, table: Annotated[Tensor, "... C"], padding: float = 0.0) -> tuple[Tensor, Tensor, Tensor]:
        """The observations, actions and rewards that `pack` took."""
        padded = torch.full((*table.shape[:-1], sum(self.padded_widths)), padding)
        padded.index_copy_(-1, self.columns, table)
        obs, actions, rewards = padded.split(self.padded_widths, -1)
        return obs.unflatten(-1, (self.agents, -1)), actions.unflatten(-1, (self.agents, -1)), rewards

    def exists(self, acted: Annotated[Tensor, "B T+1 N"]) -> Annotated[Tensor, "B T+1 C"]:
        """The cells that ever held a value: an agent's steps, and its observation after the last of them."""
        in_step = acted[..., self.owner]
        after_step = acted.roll(1, 1)[..., self.owner]
        return in_step | (after_step & self.is_part["observation"])

    def lose(
        self, truth: Annotated[Tensor, "B T+1 C"], exists: Tensor, arrived: Annotated[Tensor, "B T+1 N"], link: Link
    ) -> Annotated[Tensor, "B T+1 C"]:
        """The wall. Returns the table as it reaches the learner, with NaN in place of every value that was lost."""
        lost = ~arrived[..., self.owner] & exists
        if link.part != "record":
            lost = lost & self.is_part[link.part]
        return truth.masked_fill(lost, torch.nan)

    def errors(self, truth: Annotated[Tensor, "S E T+1 C"], table: Tensor, completed: Tensor) -> Scores:
        """An imputer's RMSE over the lost cells, in the world's own units: over all of them, and for each part of a record."""
        squared = (completed - truth).square().sum((1, 2))  # (S, C)
        lost = table.isnan().sum((1, 2))
        errors = {"imputation_rmse": (squared.sum(1) / lost.sum(1)).sqrt()}
        for part, columns in self.is_part.items():
            errors[f"imputation_rmse_{part}"] = ((squared * columns).sum(1) / (lost * columns).sum(1)).sqrt()
        return errors
