"""The world as InforMARL's learner meets it, and what each agent of a navigation task senses.

    View, Rollout, World    all that the learner knows of a world; implement World to train in another
    NavigationWorld         envs.Navigation as a World: senses, training reward and scripted yardsticks

    sense             a scene -> each agent's View, by way of
      neighbours        the edges: which entities lie within an agent's radius
      paper_features    the paper's local observation and node features
      tuned_features    the same readings as seen from the agent's goal direction, and magnified at close range
        risks             in Target, how near each of the agent's moves would bring it to each neighbour
      place_features    tuned, where goals have no owner: the places become nodes, and the network chooses among them
      claim             the control for that: a fixed rule picks each agent's place

Nothing is learnt here, and nothing outside an agent's radius reaches it, but for its own goal or the task's landmarks.
Shapes: B worlds, N agents, K neighbours, V entities, O own features, F features of a neighbour.
The work is done with B as the last axis, as in envs.py. A View has the features last, as nn.Linear wants.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Literal, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

import envs

TYPES = ("agent", "goal", "obstacle")  # a neighbour's features end with its type, one-hot, in this order
TIME_AXIS = -4  # counted from the end, these two hold for every field of a View
EPISODE_AXIS = -3


class View(NamedTuple):
    """The graph at one step. Each agent has K slots for edges, nearest first. A rollout adds a time axis before B."""

    own: Annotated[Tensor, "B N O"]  # the local observation
    nodes: Annotated[Tensor, "K B N F"]  # the neighbour as the agent sees it, ending with its type
    distance: Annotated[Tensor, "K B N 1"]  # e_ij
    sensed: Annotated[Tensor, "K B N 1"]  # False for an empty slot, whose other fields are all zero
    sender: Annotated[Tensor, "K B N 1"]  # the neighbour's number: agents first, then obstacles, then goals

    def map(self, change: Callable[[Tensor], Tensor]) -> View:
        """The same change to every field."""
        return View(*(change(field) for field in self))

    def as_one_step(self) -> View:
        """With a time axis of length 1, since networks read sequences."""
        return self.map(lambda field: field.unsqueeze(TIME_AXIS))

    def without_last_step(self) -> View:
        """Of a rollout's T + 1 views, the T in which the agents acted."""
        return self.map(lambda field: field.narrow(TIME_AXIS, 0, field.shape[TIME_AXIS] - 1))

    def flat(self) -> Annotated[Tensor, "... N O+K*F"]:
        """For networks without a graph: the local observation and the neighbours' features, laid end to end."""
        if len(self.nodes) == 0:
            return self.own
        return torch.cat([self.own, *self.nodes], -1)


# From what the agents sense and what they remember, to their actions and their new memory. It starts as None.
Policy = Callable[[View, Tensor | None], tuple[Annotated[Tensor, "B N 1"], Tensor | None]]


class Rollout(NamedTuple):
    """B whole episodes. Shorter ones, and the steps of an agent that is not there, are padded with zeros."""

    view: View  # T + 1 steps: the last is what the agents sense after their last move
    actions: Annotated[Tensor, "T B N 1"]
    rewards: Annotated[Tensor, "T B N 1"]  # each agent's own term, as shaped for training
    acted: Annotated[Tensor, "T+1 B N 1"]  # the agent took step t; nobody does in the last row
    live: Annotated[Tensor, "T+1 B N 1"]  # it has a future at t: true after a time limit, false after a real ending

    @staticmethod
    def to_time_limit(view: View, actions: Tensor, rewards: Tensor) -> Rollout:
        """Of episodes in which every agent takes every step."""
        live = torch.ones(len(actions) + 1, *actions.shape[1:], dtype=torch.bool)
        acted = torch.cat([live[1:], ~live[:1]])
        return Rollout(view, actions, rewards, acted, live)


class World(Protocol):
    """B episodes that run side by side. To train in a world of your own, return one from informarl.make_world.

    The learner calls `draw` and then `play`, and reads every size but those below from a View. NavigationWorld is the
    model to copy. A PettingZoo environment needs no code: zoo_graph.py makes a World of it.

    Draw random numbers from torch alone, and --seed and --resume stay exact. Return new tensors on each call.
    A world without distances or senders gives zeros for them, and needs one layer.
    """

    names: list[str]  # of the agents
    num_actions: int  # an action is a whole number below this
    episode_length: int | None  # None if it varies
    scaled: bool  # its inputs lie near the range -1 to 1; if not, the networks standardise them
    capturable: bool  # --cuda-graphs may record `play`: shapes are fixed, and nothing waits for the CPU

    def draw(self) -> None:
        """Choose how the next B episodes start. A capturable world writes that into the same tensors each time."""

    def observe(self) -> View:
        """A View of the right shapes. O and F must not depend on the team's size, but N and K may."""

    def play(self, policy: Policy) -> Rollout:
        """Play the episodes that were drawn last, from their start to their end."""

    def returns(self) -> Tensor:
        """The score of each agent and episode so far, without shaping. Its mean is the training curve."""

    def metrics(self) -> dict[str, Annotated[Tensor, "B"]]:
        """The scores of the finished episodes. One is called `return`."""

    def yardsticks(self) -> dict[str, Annotated[Tensor, "B"]]:
        """The scores of scripted players in the episodes that were drawn last, to print beside the policy's. May be {}."""

    def probe(self) -> dict[str, Tensor]:
        """A few answers to fixed inputs, by which a checkpoint tells this world from an edited one. May be {}.

        It is called on the CPU, with torch's random numbers fixed.
        """


@dataclass
class WorldArgs:
    """The flags of a navigation task, and of what its agents sense."""

    env_id: str = "target"
    """target, coverage, formation, line, or a module whose PettingZoo parallel_env() gives graphs (docs/pettingzoo.md)"""
    env_kwargs: str = "{}"
    """options for a module's parallel_env(), as a JSON object"""
    num_agents: int = 3
    """agents in training; play.py tests any other number"""
    num_obstacles: int = 3
    """obstacles in each episode"""
    random_obstacles: bool = False
    """draw each episode's number of obstacles from 0 to --num-obstacles"""
    arena_size: float = 1.0
    """agents start within this distance of the centre along each axis"""
    num_steps: int | None = None
    """a shorter time limit for training episodes, whose later steps are spent at the goal; evaluation keeps all 25"""
    radius: float = 1.0
    """how far an agent senses"""
    information: Literal["graph", "global", "local", "neighbourhood"] = "graph"
    """the graph, or a control without one that reads every entity (with --gru, RMAPPO), none, or the nearest few"""
    neighbourhood_size: int = 3
    """how many entities --information neighbourhood reads"""
    max_neighbours: int = 5
    """an agent attends to at most this many of the entities within its radius, nearest first"""
    features: Literal["tuned", "paper"] = "tuned"
    """how readings become inputs (sensing.py)"""
    lookahead: Literal["none", "edges", "pooled"] = "edges"
    """in Target, each edge says how likely each move is to hit that neighbour; pooled also tells the agent the worst"""
    assignment: Literal["learnt", "rule"] = "learnt"
    """where goals have no owner, who picks an agent's place: its network or, as a control, the fixed rule sensing.claim"""
    max_places: int = 7
    """with a learnt assignment, an agent also attends to this many places, nearest first"""
    progress_weight: float = 75.0
    """with a learnt assignment, a further reward in training for each unit of distance gained on the matched place"""
    collision_weight: float = 10.0
    """the cost of a collision in training; it is scored at 5"""
    centring: float = 5.0
    """in Formation, a further bonus in training: this much at a place's centre, falling to 0 at its rim"""


def idle_flags(args: WorldArgs) -> dict[str, str]:
    """The flags above that do nothing beside the others, each with the reason."""
    if args.env_id not in envs.TASKS:
        of_our_tasks = WorldArgs.__dataclass_fields__.keys() - {"env_id", "env_kwargs", "information"}
        return dict.fromkeys(sorted(of_our_tasks), f"{args.env_id} takes its options from --env-kwargs")
    idle = {"env_kwargs": f"--env-id {args.env_id} has no such option"}
    if args.information != "graph":
        idle["max_neighbours"] = "it is for --information graph"
    if args.information != "neighbourhood":
        idle["neighbourhood_size"] = "it is for --information neighbourhood"
    if args.information in ("global", "local"):
        idle["radius"] = f"--information {args.information} has no radius"
    if args.env_id != "formation":
        idle["centring"] = "it is for --env-id formation"
    if args.env_id == "target" or args.features == "paper":
        idle["assignment"] = "it is for the tuned features, where goals have no owner"
    if args.env_id != "target" or args.features == "paper" or args.information == "local":
        idle["lookahead"] = "it is for the tuned features of neighbours in Target"
    if not chooses_place(args):
        idle |= dict.fromkeys(["max_places", "progress_weight"], "the network chooses no place")
    elif args.information in ("global", "local"):
        idle["max_places"] = f"--information {args.information} reads every place or none"
    if args.num_obstacles == 0:
        idle["random_obstacles"] = "there are no obstacles"
    return idle


SCORED_COLLISION_COST = 5
SMALL_WORLD = 2 * envs.CANDIDATES  # with more entities than this, envs.nearest looks at the nearest few alone


class NavigationWorld:
    """Target, Coverage, Formation or Line, as a World."""

    scaled = True
    episode_length: int | None

    def __init__(self, args: WorldArgs, batch: int) -> None:
        self.args = args
        self.env = envs.Navigation(
            batch, args.env_id, args.num_agents, args.num_obstacles, args.random_obstacles, args.arena_size
        )
        self.start: envs.Scene | None = None
        self.names = self.env.names
        self.num_actions = len(envs.MOVES)
        self.episode_length = time_limit(args)

        entities = args.num_agents + args.num_obstacles
        if senses_goals(args):
            entities += count_landmarks(args)
        require_readable(args, entities)
        # Matching agents to places, and searching a crowd, both run on the CPU.
        self.capturable = args.env_id == "target" and entities <= SMALL_WORLD

    def draw(self) -> None:
        fresh = self.env.reset()
        if self.start is None:
            self.start = fresh
            return
        for kept, new in zip(self.start, fresh, strict=True):
            kept.copy_(new)

    def play(self, policy: Policy) -> Rollout:
        self.reset()
        memory = None
        views = []
        actions = []
        rewards = []
        with envs.without_default_device():
            for _ in range(time_limit(self.args)):
                view = self.observe()
                action, memory = policy(view, memory)
                reward = self.step(action)
                views.append(view)
                actions.append(action)
                rewards.append(reward)
            views.append(self.observe())  # the critic values the state after the last step

        fields = [torch.stack(steps, TIME_AXIS) for steps in zip(*views, strict=True)]
        return Rollout.to_time_limit(View(*fields), torch.stack(actions), torch.stack(rewards))

    def reset(self) -> None:
        """Go to the start that was drawn last."""
        assert self.start is not None, "call draw() first"
        self.env.place(self.start.pos, self.start.landmarks, self.start.obstacles)

    def observe(self) -> View:
        view, self.moves = sense(self.env.scene, self.args)
        return view

    def step(self, actions: Annotated[Tensor, "B N 1"]) -> Annotated[Tensor, "B N 1"]:
        """Act on the last View. Returns the reward that each agent trains on."""
        # Each agent numbers the actions in its own frame. `moves` turns them into the simulator's numbers.
        moves = self.moves.gather(2, actions)[..., 0].T  # (N, B)
        place, distance_before = self.env.goal, self.env.to_go
        scene, reward = self.env.step(moves)

        extra_cost = self.args.collision_weight - SCORED_COLLISION_COST
        reward = reward - extra_cost * self.env.touches
        if chooses_place(self.args):
            # By the official reward, it pays an agent to push a teammate off the nearest place, though the team gains
            # nothing. So we pay for progress towards the place that it was matched with before this step.
            progress = distance_before - envs.length(place - scene.pos)
            reward = reward + self.args.progress_weight * progress
        if self.args.env_id == "formation":  # its places sway, so an agent on the rim of one soon slips off
            centred = (1 - self.env.to_go / envs.ON_GOAL).relu()  # 1 at a place's centre, 0 from its rim outwards
            reward = reward + self.args.centring * centred
        return reward.T[..., None]

    def returns(self) -> Tensor:
        return self.env.returns

    def metrics(self) -> dict[str, Annotated[Tensor, "B"]]:
        return self.env.metrics()

    def yardsticks(self) -> dict[str, Annotated[Tensor, "B"]]:
        """Scripts that ignore everyone. One is told its place. The other shows how far `claim` goes with no network."""
        scripts = ["told"]
        if self.args.features == "tuned" and self.args.env_id != "target":
            scripts.append("claiming")

        scores = {}
        for script in scripts:
            self.reset()
            for _ in range(envs.EPISODE_LENGTH):
                place = self.env.goal
                if script == "claiming":
                    place, _ = claim(self.env.scene, self.args, self.args.num_agents)
                self.env.step(self.env.script(place))
            for name, score in self.metrics().items():
                scores[f"{script}_script_{name}"] = score
        return scores

    def probe(self) -> dict[str, Tensor]:
        """What agent 0 senses, does and earns in short episodes that start on its place, in a collision, or anywhere."""
        on_place, colliding = slice(0, 10), slice(10, 20)  # of 25 episodes
        world = type(self)(self.args, 25)
        pos, _, landmarks, obstacles = world.env.reset()
        nudge = envs.uniform(3, 0.08, 25)  # about the size of a body, so that some touch and some just miss
        pos[0, :, on_place] = (world.env.goal[0] + nudge[0])[:, on_place]
        pos[1:2, :, colliding] = (pos[0] + nudge[1])[:, colliding]
        obstacles[:1, :, colliding] = (pos[0] + nudge[2])[:, colliding]
        world.env.place(pos, landmarks, obstacles)

        # Only a few steps, since each collision magnifies the differences in rounding between machines.
        actions = torch.randint(self.num_actions, (25, self.args.num_agents, 1))
        views = []
        rewards = []
        for _ in range(3):
            views.append(world.observe())
            rewards.append(world.step(actions)[:, 0])
        moving = views[1]
        return {
            "sensing": torch.cat([moving.flat(), *moving.distance], -1)[:, 0],
            "physics": world.env.scene.pos[0],
            "reward": torch.cat(rewards, 1),
            "episode length": torch.tensor(float(envs.EPISODE_LENGTH)),
        }


def require_readable(args: WorldArgs, entities: int) -> None:
    if args.information == "global" and entities > SMALL_WORLD:
        raise ValueError(
            f"A policy that reads every entity takes at most {SMALL_WORLD}, and this world has {entities}. "
            "Lower --num-agents or --num-obstacles, or use InforMARL's graph."
        )


def time_limit(args: WorldArgs) -> int:
    """The steps in each episode that a world plays."""
    return args.num_steps or envs.EPISODE_LENGTH


def count_landmarks(args: WorldArgs) -> int:
    """Formation has its centre, Line its two ends, and the other tasks a goal for each agent."""
    return {"formation": 1, "line": 2}.get(args.env_id, args.num_agents)


def senses_goals(args: WorldArgs) -> bool:
    """Goals cannot be hit, so the tuned features spend no edge on them. The slides' neighbourhood input has none either."""
    return args.features == "paper" and args.information != "neighbourhood"


def chooses_place(args: WorldArgs) -> bool:
    """Whether places are nodes of the graph, for the network to choose among. The paper's features have goals anyway."""
    return args.env_id != "target" and args.features == "tuned" and args.assignment == "learnt"


class Edges(NamedTuple):
    """Each agent's K nearest entities, nearest first."""

    entity: Annotated[Tensor, "N K B"]  # its number: agents first, then obstacles, then goals
    offset: Annotated[Tensor, "N K 2 B"]  # p_j - p_i
    distance: Annotated[Tensor, "N K B"]
    sensed: Annotated[Tensor, "N K B"]  # within the radius


def neighbours(scene: envs.Scene, args: WorldArgs) -> Edges:
    """Edges only ever end at an agent, so a goal or an obstacle cannot relay anything."""
    kinds = [scene.pos, scene.obstacles]
    if senses_goals(args):
        kinds.append(scene.landmarks)
    entities = torch.cat(kinds)  # (V, 2, B)
    require_readable(args, len(entities))  # a robot's readings come here without a NavigationWorld

    count = {
        "graph": args.max_neighbours,
        "global": len(entities),
        "local": 0,
        "neighbourhood": args.neighbourhood_size,
    }[args.information]
    index, distance = envs.nearest(scene.pos, entities, count, skip_self=True)
    if args.information == "neighbourhood":  # its input has a fixed width, however few entities there are
        empty_slots = (0, 0, 0, count - index.shape[1])
        index = F.pad(index, empty_slots)
        distance = F.pad(distance, empty_slots, value=math.inf)

    radius = args.radius
    if args.information == "global":
        radius = envs.ABSENT / 2  # everything but the obstacles that this episode does not have
    offset = envs.pick(entities, index) - scene.pos[:, None]
    return Edges(index, offset, distance, distance < radius)


def of_agents(x: Annotated[Tensor, "N 2 B"], edges: Edges) -> Annotated[Tensor, "N K 2 B"]:
    """x of each neighbour that is an agent, and zero for the others."""
    with_zero_row = F.pad(x, (0, 0, 0, 0, 0, 1))
    return envs.pick(with_zero_row, edges.entity.clamp(max=len(x)))


class Features(NamedTuple):
    own: Annotated[Tensor, "N O B"]
    nodes: list[Annotated[Tensor, "N K _ B"]]  # the parts of a neighbour's features, but for its type
    moves: Annotated[Tensor, "N 5 B"]  # the simulator's number for each action, as the agent numbers them


def paper_features(scene: envs.Scene, args: WorldArgs, edges: Edges) -> Features:
    """Own: v_i, p_i, goal_i - p_i. Node j: v_j - v_i, p_j - p_i, goal_j - p_i."""
    N, _, B = scene.pos.shape
    own = envs.local_observation(scene, args.env_id)
    relative_velocity = of_agents(scene.vel, edges) - scene.vel[:, None]
    relative_goal = edges.offset  # a thing with no goal of its own is its goal
    if args.env_id == "target":
        relative_goal = edges.offset + of_agents(scene.landmarks[:N] - scene.pos, edges)
    moves = torch.arange(len(envs.MOVES), device=own.device)[:, None].expand(N, -1, B)
    return Features(own, [relative_velocity, edges.offset, relative_goal], moves)


def moves_in_frame(swapped: bool, x_mirrored: bool, y_mirrored: bool) -> tuple[int, ...]:
    """The simulator's numbers for a frame's five moves: stay, +x, -x, +y, -y. envs.MOVES has that order too."""
    along_x = (2, 1) if x_mirrored else (1, 2)
    along_y = (4, 3) if y_mirrored else (3, 4)
    return (0, *along_y, *along_x) if swapped else (0, *along_x, *along_y)


MOVES_IN_FRAMES = tuple(moves_in_frame(*frame) for frame in itertools.product((False, True), repeat=3))


class Frame:
    """Each agent's turn or mirror image of the world that puts its goal in the first octant, 0 <= y <= x.

    The physics and the five moves look the same in all eight frames, so one lesson then serves eight situations.
    """

    def __init__(self, to_goal: Annotated[Tensor, "N 2 B"]) -> None:
        to_goal = to_goal[:, None]
        dx, dy = to_goal.abs().split(1, 2)
        self.mirrored = to_goal < 0  # (N, 1, 2, B): for each axis, whether to flip it
        self.swapped = dx < dy  # (N, 1, 1, B): whether x and y then change places

        # A vector (x, y) becomes (sign_x x, sign_y y) or, if swapped, (sign_y y, sign_x x). Both cases are
        # straight * (x, y) + across * (y, x), where one of those two is zero.
        sign = torch.where(self.mirrored, -1.0, 1.0)
        self.straight = sign * ~self.swapped
        self.across = (sign - self.straight).flip(2)

    def __call__(self, vectors: Annotated[Tensor, "N K 2 B"]) -> Annotated[Tensor, "N K 2 B"]:
        return torch.addcmul(self.straight * vectors, self.across, vectors.flip(2))

    def moves(self) -> Annotated[Tensor, "N 5 B"]:
        """The simulator's number for each of the frame's moves."""
        x_mirrored, y_mirrored = self.mirrored.unbind(2)
        number = 4 * self.swapped.squeeze(2) + 2 * x_mirrored + y_mirrored  # (N, 1, B): the frame's, from 0 to 7
        return envs.constant(MOVES_IN_FRAMES, number.device)[number.squeeze(1)].mT


# Pairs of (time, scale) for near_field. A time is the distance coasted per unit of speed: 0.075 in one step, 0.13 in
# two, and 0.3 before coming to rest.
LOOKS_AT_GOAL = ((0, 0.05), (0.075, 0.05), (0.13, 0.15), (0.3, 0.4))
LOOKS_AT_THEIR_GOAL = ((0.075, 0.05), (0.13, 0.15))
LOOKS_AT_NEIGHBOUR = ((0, 0.15), (0.075, 0.1), (0.15, 0.15), (0.25, 0.3))


def near_field(
    offset: Annotated[Tensor, "N K 2 B"], velocity: Annotated[Tensor, "N K 2 B"], looks: tuple[tuple[float, float], ...]
) -> Annotated[Tensor, "N K 3*L B"]:
    """For each of L looks: where a thing will be after that much coasting, and how close, both fading beyond `scale`.

    On the arena's scale a collision and a near miss differ by 0.01, which a small network takes very long to notice.
    """
    time, scale = envs.constant(looks, offset.device)[..., None].split(1, 1)  # (L, 1, 1) each
    ahead = offset.unsqueeze(2).addcmul(velocity.unsqueeze(2), time).div_(scale)  # (N, K, L, 2, B): offset + time * velocity
    dx, dy = ahead.split(1, 3)
    closeness = (dx * dx).addcmul_(dy, dy).add_(1).reciprocal_()  # 1 / (1 + d^2): 1 on the same spot, and 1/2 at `scale`
    return torch.cat([2 * closeness * ahead, closeness], 3).flatten(2, 3)


def direction(to_goal: Annotated[Tensor, "N K 2 B"]) -> Annotated[Tensor, "N K 2 B"]:
    """Nearly a unit vector from far away. It shrinks to zero on the goal, where a true direction would jump about."""
    return to_goal / (0.3 + envs.length(to_goal).unsqueeze(2))


COASTING = 0.15  # agents are judged by where they will be after coasting this long, which tells where they are going

# For `risks`: the time, how far the agent's move and then the neighbour's shift a body by then, and the blur of the answer.
LOOKS_AT_MOVES = (
    (0.075, 0.05, 0, 0.003),  # after one step, if the neighbour coasts
    (0.075, 0.05, 0.05, 0.005),  # after one step, if it heads for its goal
    (0.131, 0.0875, 0.0875, 0.015),  # the same, and then both coast for another step
)
ALL_BUT_THERE = 0.04  # a neighbour this near to its goal along an axis is not expected to move along it
CERTAIN = 4  # a risk is nearly always 0, so its weights learn slowly unless it is larger than the other inputs


def risks(offset: Tensor, closing: Tensor, still_to_go: Annotated[Tensor, "N K 2 B"]) -> Annotated[Tensor, "N K 5*L B"]:
    """For each of L looks and each of the five moves: near CERTAIN if that move would touch the neighbour, else near 0.

    These are readings, and rule no move out. What a risk is worth, against the way to the goal, is left to the network.
    """
    # A guess at the neighbour's move: along the axis on which it has further to go, unless it is all but there.
    size = still_to_go.abs()
    is_chosen = (size >= size.flip(2)) & (size > ALL_BUT_THERE)
    their_move = still_to_go.sign() * is_chosen

    time, our_shift, their_shift, blur = envs.constant(LOOKS_AT_MOVES, offset.device)[..., None].split(1, 1)  # (L, 1, 1) each
    ahead = offset.unsqueeze(2) + time * closing.unsqueeze(2) + their_shift * their_move.unsqueeze(2)  # (N, K, L, 2, B)
    our_moves = our_shift[..., None] * envs.constant(envs.MOVES, offset.device)[..., None]  # (L, 5, 2, 1)
    apart = envs.length(ahead.unsqueeze(3) - our_moves)  # (N, K, L, 5, B)
    touching = ((envs.CONTACT - apart) / blur).sigmoid()
    return CERTAIN * touching.flatten(2, 3)


def tuned_features(
    scene: envs.Scene,
    edges: Edges,
    to_goal: Annotated[Tensor, "N 2 B"],
    pointers: Annotated[Tensor, "N K 2 B"],
    lookahead: str = "none",
) -> Features:
    """The paper's readings in each agent's own Frame, with near_field in place of raw offsets, and no position.

    `pointers` has one more vector for each neighbour, of which the direction matters: in Target, the way to its goal.
    """
    # 1. Turn every vector into the agent's frame.
    frame = Frame(to_goal)
    goal, velocity = frame(torch.stack([to_goal, scene.vel], 1)).split(1, 1)  # (N, 1, 2, B) each
    offset = frame(edges.offset)  # (N, K, 2, B), as are the next three
    their_velocity = frame(of_agents(scene.vel, edges))
    closing = their_velocity - velocity
    pointers = frame(pointers)
    heading = direction(goal)

    # 2. The agent's own features. Seen from the agent, its goal moves at -velocity.
    own = torch.cat([velocity, heading, near_field(goal, -velocity, LOOKS_AT_GOAL)], 2)[:, 0]

    # 3. Each neighbour's. They repeat the agent's own motion, which decides whether this neighbour is in its way.
    nodes = [closing, direction(pointers), near_field(offset, closing, LOOKS_AT_NEIGHBOUR)]
    nodes += [velocity.expand_as(offset), heading.expand_as(offset)]

    # 4. What comes next: how each neighbour nears its own goal, and which of the agent's moves would hit it.
    if lookahead != "none":
        risk = risks(offset, closing, still_to_go=pointers - COASTING * their_velocity)
        nodes += [risk, near_field(pointers, -their_velocity, LOOKS_AT_THEIR_GOAL)]
    if lookahead == "pooled":  # attention shares a weight of 1 among the neighbours, so in a crowd it dilutes each threat
        sensed_risk = risk * edges.sensed[:, :, None]
        worst = F.pad(sensed_risk, (0, 0, 0, 0, 0, 1)).amax(1)  # a row of zeros, so that an agent alone has a worst too
        own = torch.cat([own, worst], 1)
    return Features(own, nodes, frame.moves())


# Where goals have no owner: Coverage, Formation and Line.

TEAM_REACH = 16  # an agent weighs at most this many agents, and as many goals, when it looks for a place


def polygon_turn(offsets: Annotated[Tensor, "N A 2 B"], present: Tensor, corners: int) -> Annotated[Tensor, "N 1 B"]:
    """Each agent's guess of the turn of Formation's polygon, from the offsets to the centre of those that it senses."""
    # The agent of least bearing sets the turn.
    least = envs.least_bearing(offsets)

    # From across the ring that agent can be out of range. Bearings times `corners` are the same at every corner of a
    # regular polygon, so the mean direction of those gives the turn too.
    dx, dy = offsets.unbind(2)
    phase = corners * dy.atan2(dx)
    sine = (phase.sin() * present).sum(1, keepdim=True)
    cosine = (phase.cos() * present).sum(1, keepdim=True)
    average = sine.atan2(cosine) / corners

    turn = torch.where(least < math.pi / corners, least, average)
    # The clamp draws that agent near the x axis, where it can hold the radius without swaying the whole polygon.
    return turn.clamp(0, 0.36)  # radians; like the other constants of the claim, it was chosen by trial


class Knowledge(NamedTuple):
    """What each agent knows of A agents, the first of which is itself, and of P places."""

    pos: Annotated[Tensor, "N A 2 B"]
    vel: Annotated[Tensor, "N A 2 B"]
    present: Annotated[Tensor, "N A B"]  # False for a teammate out of range, whose row repeats the agent's own
    places: Annotated[Tensor, "N P 2 B"]
    known: Annotated[Tensor, "N P B"]  # False for a goal out of range
    radius: float


def knowledge(scene: envs.Scene, args: WorldArgs, team_size: int) -> Knowledge:
    pos = scene.pos
    N, _, B = pos.shape
    radius = args.radius
    count = min(team_size, TEAM_REACH)
    if args.information == "global":
        radius = math.inf
        count = team_size
    elif args.information == "local":
        radius = 0

    # 1. The team as each agent knows it: itself, then the nearest others. It stands in for those out of range.
    others, distance = envs.nearest(pos, pos, count - 1, skip_self=True)
    in_range = distance < radius
    itself = torch.arange(N, device=pos.device)[:, None, None].expand(N, 1, B)
    members = torch.cat([itself, others.where(in_range, itself)], 1)  # (N, A, B)
    present = F.pad(in_range, (0, 0, 1, 0), value=True)

    # 2. The places as it knows them.
    if args.env_id == "coverage":
        goals, distance = envs.nearest(pos, scene.landmarks, count)
        places = envs.pick(scene.landmarks, goals)
        known = distance < radius
        known[:, :1] = True  # the nearest goal is part of the local observation
    else:
        turn: Tensor | float = 0.0
        if args.env_id == "formation":  # the polygon turns with the agents, so each lays it out from those that it senses
            soon = envs.pick(pos + 0.03 * scene.vel, members)
            turn = polygon_turn(soon - scene.landmarks[0], present, team_size)
        places = envs.slots(args.env_id, scene.landmarks, team_size, args.arena_size, turn).expand(N, -1, -1, -1)
        known = torch.ones_like(places[:, :, 0], dtype=torch.bool)
    return Knowledge(envs.pick(pos, members), envs.pick(scene.vel, members), present, places, known, radius)


AT_A_PLACE = 0.12  # a teammate this near to a place is probably staying there
FAR = 1e4  # the distance to what an agent does not know of


def competition(knows: Knowledge) -> tuple[Annotated[Tensor, "N P B"], Annotated[Tensor, "N P 5 B"]]:
    """How far each agent is from each place, and five readings of how contested that place is.

    They are distances to nearest teammates. They give no place to anyone: what follows from them is for the network to learn.
    """
    soon = knows.pos + COASTING * knows.vel
    apart = envs.length(knows.places[:, None] - soon[:, :, None])  # (N, A, P, B)
    apart = apart.where(knows.known[:, None] & knows.present[:, :, None], FAR)
    mine = apart[:, 0]
    theirs = F.pad(apart[:, 1:], (0, 0, 0, 0, 0, 1), value=FAR)  # one more row, so that an agent alone has a minimum too

    # Two kinds of teammate may want a place: those with no nearer one, and those that are not at any yet.
    their_nearest = theirs.amin(2, keepdim=True)
    drawn = theirs.where(theirs == their_nearest, FAR).amin(1)  # (N, P, B): the distance of the closest of each kind
    adrift = theirs.where(their_nearest > AT_A_PLACE, FAR).amin(1)

    readings = [
        1 / (1 + (drawn / 0.1).square()),  # near 1 if a teammate stands on the place
        ((drawn - mine) / 0.15).tanh(),  # this agent's lead over each kind: 1 if it is well ahead, and -1 if well behind
        ((adrift - mine) / 0.3).tanh(),
        (mine < knows.radius).float(),  # of a place further off, it cannot tell whether it is taken
        mine.clamp(max=2),
    ]
    return mine, torch.stack(readings, 2)


def place_features(scene: envs.Scene, args: WorldArgs, edges: Edges, team_size: int) -> tuple[Features, Edges]:
    """tuned_features, with one more edge from each of the nearest places. The frame points at the very nearest."""
    N, K, _ = edges.entity.shape
    knows = knowledge(scene, args, team_size)
    distance, readings = competition(knows)

    # 1. Sort the places, nearest first.
    count = {"global": team_size, "local": 0}.get(args.information, args.max_places)
    _, order = distance.topk(min(max(count, 1), distance.shape[1]), 1, largest=False)  # (N, P, B)
    to_place = (knows.places - scene.pos[:, None]).take_along_dim(order[:, :, None], 1)
    readings = readings.take_along_dim(order[:, :, None], 1)
    known = knows.known.gather(1, order)
    to_nearest, of_nearest = to_place[:, 0], readings[:, :1]

    # 2. They become edges, after those from agents and obstacles. Padding adds empty slots or, if negative, cuts slots off.
    if args.information != "neighbourhood":  # whose input has a fixed width, however few places there are
        count = min(count, order.shape[1])
    more = count - order.shape[1]
    to_place = F.pad(to_place, (0, 0, 0, 0, 0, more))
    known = F.pad(known, (0, 0, 0, more))
    a_goal = torch.full_like(known, N + len(scene.obstacles), dtype=torch.long)
    places = Edges(a_goal, to_place, envs.length(to_place), known)
    edges = Edges(*(torch.cat(pair, 1) for pair in zip(edges, places, strict=True)))
    readings = F.pad(readings, (0, 0, 0, 0, K, more))  # (N, K + P, 5, B): agents and obstacles get zeros

    # 3. The features. Every node repeats how the nearest place stands, since that decides whether another is of interest.
    the_way = edges.offset - COASTING * scene.vel[:, None]
    own, nodes, moves = tuned_features(scene, edges, to_nearest, pointers=the_way)
    nodes += [readings, of_nearest[:, :, :2].expand(-1, K + count, -1, -1)]

    # An agent that sees no free place must search, so it needs to know where the middle is: the arena's or the figure's.
    from_middle = scene.pos if args.env_id == "coverage" else scene.pos - scene.landmarks.mean(0)
    from_middle = Frame(to_nearest)(from_middle[:, None] / args.arena_size)
    own = torch.cat([own, of_nearest[:, 0], from_middle[:, 0]], 1)
    return Features(own, nodes, moves), edges


UNKNOWN_COST = 1e4  # of a place that the agent does not know: more than that of any that it does


def claim(scene: envs.Scene, args: WorldArgs, team_size: int) -> tuple[Annotated[Tensor, "N 2 B"], Annotated[Tensor, "N B"]]:
    """Each agent shares out the P places that it knows among the A agents that it senses, and heads for its own share.

    This is not the assignment behind the reward: agents sense different things, so two may claim one place. In
    Coverage an agent may find every goal that it senses taken. It is then `searching`, and circles the arena's centre.
    Returns where each agent heads, and whether it is searching.
    """
    pos = scene.pos
    N, _, B = pos.shape
    team, _, present, places, known, _ = knowledge(scene, args, team_size)

    # 1. The cost of each pairing. Squared distances favour paths that do not cross. An unsensed agent, or an unknown
    # place, costs the same in every pairing, so it cannot sway the result.
    cost = envs.length(places[:, None] - team[:, :, None]).square()  # (N, A, P, B)
    cost = cost.where(known[:, None], UNKNOWN_COST) * present[:, :, None]
    _, A, P, _ = cost.shape
    if A > P:  # every agent needs a share, if only an unknown one
        cost = F.pad(cost, (0, 0, 0, A - P), value=UNKNOWN_COST)
        known = F.pad(known, (0, 0, 0, A - P))

    # 2. Each agent solves its own assignment problem, in which it is row 0.
    shares = envs.match(cost.movedim(3, 1).flatten(0, 1))  # (N * B, A)
    choice = shares[:, 0].view(N, 1, B)
    searching = ~known.gather(1, choice)  # (N, 1, B)
    choice = choice.clamp(max=P - 1)[:, :, None].expand(-1, -1, 2, -1)
    place = places.gather(1, choice)[:, 0]  # (N, 2, B)

    # 3. An agent that searches heads for a point a third of a turn further round the centre.
    # That point is on a circle of 0.45 of the arena, from which most goals come into range as it goes round.
    x, y = pos.unbind(1)
    ahead = torch.stack([-y, x], 1) - 0.5 * pos
    lookout = 0.45 * args.arena_size * ahead / envs.length(ahead).clamp(min=1e-6)[:, None]
    return torch.where(searching, lookout, place), searching[:, 0]


def sense(scene: envs.Scene, args: WorldArgs, team_size: int | None = None) -> tuple[View, Annotated[Tensor, "B N 5"]]:
    """Each agent's graph, and the simulator's number for each of the five actions as the agent's network numbers them.

    `team_size` is for a robot, whose scene holds only the agents that it senses.
    """
    N = len(scene.pos)
    edges = neighbours(scene, args)
    if args.features == "paper":
        features = paper_features(scene, args, edges)
    elif args.env_id == "target":  # only here does an agent know where its neighbours want to go
        to_goal = scene.landmarks[:N] - scene.pos
        features = tuned_features(scene, edges, to_goal, pointers=of_agents(to_goal, edges), lookahead=args.lookahead)
    elif args.assignment == "learnt":
        features, edges = place_features(scene, args, edges, team_size or N)
    else:
        place, searching = claim(scene, args, team_size or N)
        features = tuned_features(scene, edges, place - scene.pos, pointers=torch.zeros_like(edges.offset))
        features = features._replace(own=torch.cat([features.own, searching[:, None]], 1))

    is_agent = edges.entity < N
    is_goal = edges.entity >= N + len(scene.obstacles)
    is_obstacle = ~(is_agent | is_goal)
    kind = torch.stack([is_agent, is_goal, is_obstacle], 2)  # (N, K, 3, B), in the order of TYPES

    # Whatever lies beyond the radius is wiped, so that no network can read it.
    sensed = edges.sensed[:, :, None]  # (N, K, 1, B)
    nodes = torch.cat([*features.nodes, kind], 2) * sensed
    distance = edges.distance[:, :, None].where(sensed, 0)
    sender = edges.entity[:, :, None] * sensed

    own = features.own.permute(2, 0, 1)  # (N, O, B) -> (B, N, O)
    per_edge = [x.permute(1, 3, 0, 2) for x in (nodes, distance, sensed, sender)]  # (N, K, _, B) -> (K, B, N, _)
    return View(own, *per_edge).map(Tensor.contiguous), features.moves.permute(2, 0, 1)
