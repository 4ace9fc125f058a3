"""Particle worlds, batched in torch, and the link that loses their records on the way to the learner.

    move, contact_force        the physics that all six scenarios share
    SpeakerListener, Tag       the IA-MARL paper's scenarios
    Navigation                 InforMARL's Target, Coverage, Formation and Line
    Link                       which records reach the learner

B worlds run side by side, and B is the last axis here: positions are (N, 2, B). Every operation then runs along
long, contiguous rows, where a last axis of size 2 would leave a CPU's vector units idle.
Tensors are made on torch's default device, so torch.set_default_device("cuda") moves everything to a GPU.
"""

import math
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

EPISODE_LENGTH = 25
DT = 0.1
DAMPING = 0.25

Policy = Callable[[Annotated[Tensor, "N O B"]], Annotated[Tensor, "N A B"]]


def length(x: Annotated[Tensor, "... 2 B"]) -> Annotated[Tensor, "... B"]:
    dx, dy = x.unbind(-2)
    return (dx * dx).addcmul_(dy, dy).sqrt_()


def uniform(count: int, half_width: float, batch: int) -> Annotated[Tensor, "count 2 B"]:
    return torch.empty(count, 2, batch).uniform_(-half_width, half_width)


def contact_force(offset: Annotated[Tensor, "N V 2 B"], distance: Tensor, reach: Tensor | float) -> Annotated[Tensor, "N 2 B"]:
    """MPE's soft contact: each body at `offset` pushes back with 100 k softplus((reach - d) / k), where k = 0.001.

    A body exerts nothing on itself, nor on one at the very same spot, since the offset is then zero.
    """
    overlap = F.softplus((reach - distance).clamp_(min=-0.03), beta=1000)  # the clamp (1e-16) keeps exp() off its slow path
    return -100 * (offset * (overlap / distance.clamp(min=1e-12)).unsqueeze(2)).sum(1)


def move(
    pos: Tensor, vel: Tensor, force: Tensor, top_speed: Tensor | float | None, position_first: bool = False
) -> tuple[Tensor, Tensor]:
    """One step for unit masses. The original MPE moves with the new velocity; mpe2 (`position_first`) with the old."""
    new_vel = torch.add((1 - DAMPING) * vel, force, alpha=DT)
    if top_speed is not None:
        new_vel = new_vel / (length(new_vel) / top_speed).clamp_(min=1).unsqueeze(1)
    return torch.add(pos, vel if position_first else new_vel, alpha=DT), new_vel


class Episodes(NamedTuple):
    """Whole episodes of B worlds. Row t holds (o_t, a_t, r_t); one more row holds the observation after the last step."""

    obs: Annotated[Tensor, "B T+1 N O"]  # agents with fewer numbers are padded with zeros
    actions: Annotated[Tensor, "B T+1 N A"]
    rewards: Annotated[Tensor, "B T+1 N"]
    acted: Annotated[Tensor, "B T+1 N"]  # the agent took step t, so it has a record to lose
    live: Annotated[Tensor, "B T+1 N"]  # it has a future at t: true after a time limit, false after a real ending


def play(env: Any, policy: Policy) -> Episodes:
    """One episode in each of the env's worlds. They all end by the time limit, which is not a terminal state."""
    obs, actions, rewards = [env.reset()], [], []
    for _ in range(EPISODE_LENGTH):
        actions.append(policy(obs[-1]))
        next_obs, reward = env.step(actions[-1])
        obs.append(next_obs)
        rewards.append(reward)
    o, a, r = (torch.stack(x).movedim(-1, 0) for x in (obs, [*actions, 0 * actions[0]], [*rewards, 0 * rewards[0]]))
    acted = (torch.arange(EPISODE_LENGTH + 1) < EPISODE_LENGTH)[:, None].expand_as(r)
    return Episodes(o, a, r, acted, torch.ones_like(acted))


class SpeakerListener:
    """Each speaker sees which of 2 + pairs landmarks is the goal and cannot move; its listener moves and cannot see it.

    Agents are the speakers, then the listeners. A speaker's action is its message, one number per landmark, heard on
    the next step by its own listener alone. A listener's is its force, two numbers in [-1, 1]. Both earn -d^2.
    """

    def __init__(self, batch: int, num_pairs: int = 1, position_first: bool = False) -> None:
        self.batch, self.pairs, self.position_first = batch, num_pairs, position_first
        self.colours = num_pairs + 2
        self.names = [f"{role}_{k}" for role in ("speaker", "listener") for k in range(num_pairs)]
        self.obs_sizes = [self.colours] * num_pairs + [2 + 3 * self.colours] * num_pairs
        self.action_sizes = [self.colours] * num_pairs + [2] * num_pairs
        self.discrete = [False] * len(self.names)

    def reset(self) -> Annotated[Tensor, "N O B"]:
        target = torch.randint(self.colours, (self.pairs, self.batch))
        return self.place(uniform(self.pairs, 1, self.batch), uniform(self.colours, 1, self.batch), target)

    def place(self, listeners: Tensor, landmarks: Tensor, target: Annotated[Tensor, "pairs B"]) -> Tensor:
        self.pos, self.vel, self.landmarks = listeners, torch.zeros_like(listeners), landmarks
        self.goal = landmarks.gather(0, target[:, None].expand(-1, 2, -1))
        colour = 0.15 + 0.5 * (target[:, None] == torch.arange(self.colours)[:, None])  # (pairs, colours, B)
        self.speaker_obs = F.pad(colour, (0, 0, 0, 2 + 2 * self.colours))
        return self.observe(torch.zeros_like(colour))

    def observe(self, message: Tensor) -> Tensor:
        offsets = (self.landmarks - self.pos[:, None]).flatten(1, 2)
        return torch.cat([self.speaker_obs, torch.cat([self.vel, offsets, message], 1)])

    def step(self, actions: Annotated[Tensor, "N A B"]) -> tuple[Tensor, Annotated[Tensor, "N B"]]:
        self.pos, self.vel = move(self.pos, self.vel, 5 * actions[self.pairs :, :2], None, self.position_first)
        reward = -(self.pos - self.goal).square().sum(1)
        return self.observe(actions[: self.pairs]), torch.cat([reward, reward])

    def script(self, told: bool) -> Annotated[Tensor, "N A B"]:
        """Two yardsticks: drive to the goal, or, ignoring messages, to the landmarks' centre, the best guess for -d^2."""
        aim = self.goal if told else self.landmarks.mean(0)
        force = (20 * (aim - self.pos) - 2 * self.vel).clamp(-1, 1)  # full force, braking just in time
        return F.pad(force, (0, 0, 0, self.colours - 2, self.pairs, 0))


class Tag:
    """Slow predators chase one fast prey, the last agent, around two solid landmarks. Actions are forces in [-1, 1]^2."""

    def __init__(self, batch: int, num_predators: int = 3, position_first: bool = False) -> None:
        self.batch, self.position_first, n = batch, position_first, num_predators
        self.names = [f"predator_{k}" for k in range(n)] + ["prey_0"]
        self.obs_sizes = [10 + 2 * n] * n + [8 + 2 * n]
        self.action_sizes = [2] * (n + 1)
        self.discrete = [False] * (n + 1)
        self.gain = torch.tensor([3.0] * n + [4.0])[:, None, None]
        self.top_speed = torch.tensor([1.0] * n + [1.3])[:, None]
        self.is_predator = (torch.arange(n + 1) < n)[:, None, None]
        self.radii = torch.tensor([0.2, 0.2] + [0.075] * n + [0.05])  # bodies are the landmarks, then the agents
        self.others = torch.tensor([[j for j in range(n + 3) if j != i + 2] for i in range(n + 1)])  # (N, V)
        self.reach = (self.radii[2:, None] + self.radii[self.others])[..., None]

    def reset(self) -> Annotated[Tensor, "N O B"]:
        return self.place(uniform(len(self.names), 1, self.batch), uniform(2, 0.9, self.batch))

    def place(self, agents: Tensor, landmarks: Tensor) -> Tensor:
        self.pos, self.vel, self.landmarks = agents, torch.zeros_like(agents), landmarks
        return self.observe()

    def observe(self) -> Tensor:
        bodies = torch.cat([self.landmarks, self.pos]).index_select(0, self.others.flatten())
        self.offset = bodies.unflatten(0, self.others.shape) - self.pos[:, None]  # (N, V, 2, B); the next step reuses it
        self.distance = length(self.offset)
        return torch.cat([self.vel, self.pos, self.offset.flatten(1, 2), self.vel[-1] * self.is_predator], 1)

    def step(self, actions: Annotated[Tensor, "N 2 B"]) -> tuple[Tensor, Annotated[Tensor, "N B"]]:
        force = contact_force(self.offset, self.distance, self.reach).addcmul_(self.gain, actions)
        self.pos, self.vel = move(self.pos, self.vel, force, self.top_speed, self.position_first)
        obs = self.observe()
        caught = 10.0 * (self.distance[-1, 2:] < self.reach[-1, 2:]).sum(0, keepdim=True)  # paid to every predator
        x = self.pos[-1].abs()  # there are no walls, so the prey is fined for leaving the square
        fine = torch.where(x < 1, 10 * (x - 0.9).relu(), (2 * x - 2).exp().clamp(max=10)).sum(0)
        return obs, torch.cat([caught.expand(len(self.names) - 1, -1), -caught - fine])


TASKS = ("target", "coverage", "formation", "line")
ABSENT = 1e4  # both coordinates of an obstacle that an episode does not have
CONTACT = 0.1  # every entity is a disc of radius 0.05
ON_GOAL = 0.05
MOVES = ((0, 0), (1, 0), (-1, 0), (0, 1), (0, -1))  # the five actions; the force is 5 times this
CANDIDATES = 32  # in a crowd, only this many nearest entities can be touched or sensed


class Scene(NamedTuple):
    pos: Annotated[Tensor, "N 2 B"]
    vel: Annotated[Tensor, "N 2 B"]
    landmarks: Annotated[Tensor, "L 2 B"]  # the N goals; or Formation's centre; or Line's two ends
    obstacles: Annotated[Tensor, "M 2 B"]


def pick(x: Annotated[Tensor, "V 2 B"], index: Annotated[Tensor, "... B"]) -> Annotated[Tensor, "... 2 B"]:
    return x.gather(0, index.flatten(0, -2)[:, None].expand(-1, 2, -1)).unflatten(0, index.shape[:-1])


def around(pos: Annotated[Tensor, "N 2 B"], points: Annotated[Tensor, "V 2 B"]) -> tuple[Tensor, Tensor, Tensor]:
    """The points worth a look from each position: index (N, C, B), offset (N, C, 2, B) and distance (N, C, B).

    Usually that is all of them. In a crowd a k-d tree first picks the nearest, so the cost per agent stays flat.
    """
    (N, _, B), V = pos.shape, len(points)
    if V <= 2 * CANDIDATES:
        index, offset = torch.arange(V)[:, None].expand(N, V, B), points - pos[:, None]
    else:
        from scipy.spatial import KDTree

        worlds = zip(pos.movedim(2, 0).numpy(force=True), points.movedim(2, 0).numpy(force=True), strict=True)
        index = torch.stack([torch.as_tensor(KDTree(there).query(here, CANDIDATES)[1]) for here, there in worlds], 2)
        offset = pick(points, index) - pos[:, None]
    return index, offset, length(offset)


def nearest(pos: Tensor, points: Tensor, count: int, skip_self: bool = False) -> tuple[Tensor, Tensor]:
    """Index and distance, each (N, count or fewer, B), of the nearest points, nearest first."""
    index, _, distance = around(pos, points)
    if skip_self:  # by index and not by distance: two agents on one spot still sense each other
        distance.masked_fill_(index == torch.arange(len(pos))[:, None, None], torch.inf)
    distance, order = distance.topk(min(count, index.shape[1] - skip_self), 1, largest=False)
    return index.gather(1, order), distance


def match(cost: Annotated[Tensor, "B rows columns"]) -> Annotated[Tensor, "B rows"]:
    """The Hungarian assignment: a column for each row, each used once, at the least total cost."""
    import numpy as np
    from scipy.optimize import linear_sum_assignment

    # Convert them all at once, or scipy would convert each one, which takes as long as solving it.
    matrices = cost.double().contiguous().numpy(force=True)
    chosen = np.concatenate([columns for _, columns in map(linear_sum_assignment, matrices)])
    return torch.as_tensor(chosen).view(len(cost), -1)


def least_bearing(offsets: Annotated[Tensor, "... N 2 B"]) -> Annotated[Tensor, "... 1 B"]:
    """Formation's polygon has a corner in the direction of this agent, anticlockwise from the x axis."""
    dx, dy = offsets.unbind(-2)
    return (dy.atan2(dx) % math.tau).amin(-2, keepdim=True)


def slots(task: str, landmarks: Tensor, count: int, size: float, turn: Tensor | float = 0.0) -> Annotated[Tensor, "count 2 B"]:
    """The places to fill: the goals; a regular polygon round the centre, turned by `turn`; or a line from end to end."""
    if task == "formation":
        angle = turn + torch.arange(count)[:, None] * (math.tau / count)
        return landmarks + 0.5 * size * torch.stack([angle.cos(), angle.sin()], -2)
    if task == "line":
        return torch.lerp(landmarks[:1], landmarks[1:], torch.linspace(0, 1, count)[:, None, None])
    return landmarks


def scatter(
    draw: Callable[[], Annotated[Tensor, "N 2 B"]], keep_off: Annotated[Tensor, "M 2 B"], apart: bool = True
) -> Tensor:
    """Draw points, and draw again each that touches `keep_off` or, if they must be `apart`, one placed before it."""
    points = draw()
    N, rank = len(points), torch.arange(len(points))[:, None, None]
    placed = torch.zeros_like(points[:, 0], dtype=torch.bool)
    for _ in range(2000):
        index, _, distance = around(points, torch.cat([points, keep_off]))
        earlier = (index < rank) | placed.gather(0, index.clamp(max=N - 1).flatten(0, 1)).view(index.shape)
        placed |= ~((distance < CONTACT) & ((index >= N) | (earlier & apart))).any(1)
        if placed.all():
            return points
        points = points.where(placed[:, None], draw())
    raise ValueError("There is no room left in the arena. Raise --arena-size, or lower --num-agents or --num-obstacles.")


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
        self.batch, self.task, self.size = batch, task, arena_size
        self.num_agents, self.num_obstacles, self.random_obstacles = num_agents, num_obstacles, random_obstacles
        self.names = [f"agent_{k}" for k in range(num_agents)]
        self.forces = 5.0 * torch.tensor(MOVES)
        if task not in TASKS or num_agents < 1 or num_obstacles < 0 or not 0.25 <= arena_size <= 1000:
            raise ValueError(
                f"Navigation needs a task from {TASKS}, an agent, 0 or more obstacles and an arena of 0.25 to 1000."
            )
        # Random placement slows sharply as discs come to cover a third of the area where goals are drawn.
        needed = math.sqrt((num_agents + num_obstacles) / 90)
        if task == "formation" and num_agents > 1:
            needed = max(needed, CONTACT / math.sin(math.pi / num_agents))
        if task == "line":
            needed = max(needed, CONTACT * (num_agents - 1) / 1.25)
        if needed > arena_size:
            raise ValueError(
                f"{num_agents} agents and {num_obstacles} obstacles do not fit a {task} arena of size {arena_size:g}. "
                f"Pass --arena-size {math.ceil(10 * needed) / 10:g} or more."
            )

    def reset(self) -> Scene:
        N, M, B, size = self.num_agents, self.num_obstacles, self.batch, self.size
        tile = min(size, 1)
        landmarks = keep_off = torch.zeros(0, 2, B)
        if self.task == "formation":  # obstacles keep clear of the whole ring, since the polygon may take any turn
            landmarks = uniform(1, 0.5 * size, B)
            keep_off = slots(self.task, landmarks, 60 * math.ceil(size), size)
        if self.task == "line":
            start, bearing = uniform(1, 0.25 * size, B), 2 * math.pi * torch.rand(B)
            bearings = bearing + torch.arange(72)[:, None] * math.radians(5)
            ends = start + 1.25 * size * torch.stack([bearings.cos(), bearings.sin()], 1)
            landmarks = torch.cat([start, pick(ends, ends.abs().amax(1).lt(size).int().argmax(0, keepdim=True))])
            keep_off = slots(self.task, landmarks, N, size)
        obstacles = scatter(lambda: uniform(M, size - 0.2 * tile, B), keep_off, apart=False) if M else torch.zeros(0, 2, B)
        if self.random_obstacles:  # the absent ones wait far outside, so that shapes stay fixed
            obstacles = obstacles.where(torch.arange(M)[:, None, None] < torch.randint(M + 1, (B,)), ABSENT)
        agents = scatter(lambda: uniform(N, size, B), obstacles)
        if self.task in ("target", "coverage"):
            # In a large arena each agent starts at a random spot of a standard-sized square of its own, where its goal
            # is drawn, so goals are as near as in training. In a standard arena that is the official rule.
            centres = (agents + uniform(N, 1, B)).clamp(1 - size, size - 1) if size > 1 else 0
            landmarks = scatter(lambda: centres + uniform(N, 0.8 * tile, B), obstacles)
        return self.place(agents, landmarks, obstacles)

    def place(self, agents: Tensor, landmarks: Tensor, obstacles: Tensor) -> Scene:
        self.scene, self.time = Scene(agents, torch.zeros_like(agents), landmarks, obstacles), 0
        self.returns, self.collisions = torch.zeros(2, *agents[:, 0].shape)  # (N, B) each, summed over the episode
        self.first_arrival = torch.full_like(self.returns, EPISODE_LENGTH)
        self.filled = torch.zeros_like(self.returns, dtype=torch.bool)  # the places that have been reached in time
        self.survey()
        return self.scene

    def survey(self) -> None:
        """From the present positions: the contact forces, who touches what, and each agent's place."""
        pos, _, landmarks, obstacles = self.scene
        N = len(pos)
        index, offset, distance = around(pos, torch.cat([pos, obstacles]))
        self.push, touching = contact_force(offset, distance, CONTACT), distance < CONTACT
        self.touches = (touching & (index < N)).sum(1) - 1 + (touching & (index >= N)).any(1)  # nobody hits itself
        self.assigned, self.goal = torch.arange(N)[:, None].expand(N, self.batch), landmarks
        if self.task != "target":
            places = slots(self.task, landmarks, N, self.size, least_bearing(pos - landmarks[0]))
            self.assigned = match(length(places - pos[:, None]).movedim(2, 0)).T
            self.goal = pick(places, self.assigned)
        self.to_go = length(self.goal - pos)

    def step(self, actions: Annotated[Tensor, "N B"]) -> tuple[Scene, Annotated[Tensor, "N B"]]:
        """Returns the new scene and each agent's own term of the team reward."""
        pos, vel = move(self.scene.pos, self.scene.vel, self.forces[actions].mT + self.push, 2.0)
        self.scene, self.time = self.scene._replace(pos=pos, vel=vel), self.time + 1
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
        """The official metrics of a finished episode, and a stricter one. Taking turns on one place is no success."""
        arrived = self.first_arrival < EPISODE_LENGTH
        return {
            "return": self.returns.mean(0),
            "completion_time": self.first_arrival.mean(0) / EPISODE_LENGTH,
            "collisions_per_agent": self.collisions.mean(0),
            "success_rate": (arrived & self.filled).all(0).float(),
            "settled_rate": (self.to_go < ON_GOAL).all(0).float(),
            "arrival_rate": arrived.float().mean(0),
        }

    def script(self, goal: Tensor | None = None) -> Annotated[Tensor, "N B"]:
        """A yardstick that is told its place and ignores everyone: the first move of the best of all 125 three-step plans."""
        pos, vel, score = (
            (self.scene.pos - (self.goal if goal is None else goal))[None],
            self.scene.vel[None],
            torch.zeros(1, 1, 1),
        )
        for _ in range(3):  # each round puts every plan so far through each of the five moves
            force = self.forces.repeat(len(pos), 1).repeat_interleave(self.num_agents, 0)[..., None]
            pos, vel, score = (x.repeat_interleave(5, 0) for x in (pos, vel, score))
            pos, vel = (x.view(pos.shape) for x in move(pos.flatten(0, 1), vel.flatten(0, 1), force, None))
            score = score + 5 * (length(pos) < ON_GOAL) - length(pos)
        return score.max(0).indices // 25


def known_goals(scene: Scene, task: str) -> Annotated[Tensor, "N 2or4 B"]:
    """What an agent is told of its goal: its own (Target), the nearest (Coverage), or where the landmarks are."""
    if task == "coverage":
        return pick(scene.landmarks, nearest(scene.pos, scene.landmarks, 1)[0][:, 0])
    N = len(scene.pos)
    return scene.landmarks[:N] if task == "target" else scene.landmarks.flatten(0, 1).expand(N, -1, -1)


def local_observation(scene: Scene, task: str) -> Annotated[Tensor, "N 6or8 B"]:
    goals = known_goals(scene, task).unflatten(1, (-1, 2)) - scene.pos[:, None]
    return torch.cat([scene.vel, scene.pos, goals.flatten(1, 2)], 1)


class Link:
    """Loses agent i's record at step t with probability p_i: independently, as in the paper, or in bursts.

    Bursts follow Gilbert and Elliott: a two-state chain per agent that leaves a burst with probability 1 / length,
    and enters one just often enough to lose the share p_i overall. Each episode starts from the chain's steady state.
    `part` says what goes missing: the whole record, or only its observation, action or reward (footnote 1).
    """

    def __init__(self, rates: list[float], burst_length: float | None = None, part: str = "record") -> None:
        for p in rates:
            if not 0 <= p < 1:
                raise ValueError(f"--p-missing is a probability in [0, 1), not {p}. For 20% loss, pass 0.2.")
        self.part, self.lossy = part, max(rates) > 0
        self.rate = self.enter = self.stay = torch.tensor(rates)  # P(lost); the same after an arrival; after a loss
        if burst_length is not None:
            shortest = max(1, max(rates) / (1 - max(rates)))
            if not shortest - 1e-9 <= burst_length < math.inf:
                raise ValueError(f"To lose {max(rates):.0%} of records, --burst-length must be at least {shortest:.3g}.")
            self.enter = self.rate / (1 - self.rate) / burst_length
            self.stay = (self.rate > 0) * (1 - 1 / burst_length)

    @staticmethod
    def from_flags(args: Any, agents: int) -> "Link":
        rates = list(args.p_missing_per_agent) or [args.p_missing] * agents
        if len(rates) != agents or (args.p_missing_per_agent and args.p_missing):
            raise ValueError(f"--p-missing-per-agent takes {agents} values here, one per agent, and replaces --p-missing.")
        return Link(rates, args.burst_length, args.lose)

    def advance(self, lost: Tensor | None, draw: Annotated[Tensor, "... N"]) -> Tensor:
        """Who loses this step's record, given who lost the last one (None at an episode's start) and U(0, 1) draws."""
        return draw < (self.rate if lost is None else torch.where(lost, self.stay, self.enter))

    def arrivals(self, acted: Annotated[Tensor, "B T+1 N"]) -> Annotated[Tensor, "B T+1 N"]:
        """The paper's m. An agent's final observation travels in its last record, and an absent agent loses nothing."""
        if not self.lossy:
            return torch.ones_like(acted)
        steps: list[Tensor] = []
        for draw in torch.rand(acted.shape).unbind(1):
            steps.append(self.advance(steps[-1] if steps else None, draw))
        lost = torch.stack(steps, 1) & acted
        return ~torch.where(acted, lost, lost.roll(1, 1))  # nobody acts in the last row, so nothing wraps around

    def loses(self, part: str) -> bool:
        return self.part in ("record", part)

    def usable(self, arrived: Annotated[Tensor, "B T+1 N"], acted: Tensor, rule: str) -> Annotated[Tensor, "B T+1 N"]:
        """The steps that each agent may learn from: Eq. 15 (masked), Eq. 17 (drop), or every step that it took (all)."""
        if rule == "all":
            return acted
        if self.loses("observation"):  # step t needs o_{t+1}, but never the next action or reward
            arrived = arrived & arrived.roll(-1, 1)
        return acted & (arrived if rule == "masked" else arrived.all(2, keepdim=True))

    def usable_share(self, rule: str) -> Annotated[Tensor, "N"]:
        """The chance that a step is usable: (1 - p)^2 in Eq. 16, and its product over agents in Eq. 17."""
        share = (1 - self.rate.double()) * (1 - self.enter.double() * self.loses("observation"))
        return {"masked": share, "drop": share.prod().expand_as(share), "all": torch.ones_like(share)}[rule]
