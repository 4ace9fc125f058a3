"""What each agent of a navigation task senses, turned into the numbers that InforMARL's networks read.

    neighbours       the edges: which entities lie within an agent's radius
    paper_features   the paper's local observation and node features
    tuned_features   the same readings as seen from the agent's goal direction, and magnified at close range
    claim            tuned, where goals have no owner: the place that an agent picks from what it senses

Nothing is learnt here, and nothing outside an agent's radius reaches it, but for its own goal or the task's landmarks.
The work is done with the B worlds as the last axis, as in envs.py; a View has the features last, as nn.Linear wants.
"""

import math
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import envs

CLAIM_REACH = 16  # an agent weighs at most this many agents, and as many goals, when it picks a place


class View(NamedTuple):
    """The graph at one step. Edge k of agent i comes from its k-th nearest entity; a rollout adds a time axis before B."""

    own: Annotated[Tensor, "B N O"]  # the local observation
    nodes: Annotated[Tensor, "K B N F"]  # the neighbour as the agent sees it; the last three numbers are its type
    distance: Annotated[Tensor, "K B N 1"]  # e_ij
    sensed: Annotated[Tensor, "K B N 1"]  # False for an empty slot, whose other fields are all zero
    sender: Annotated[Tensor, "K B N 1"]  # the neighbour's number: agents first, then obstacles, then goals


def flat(view: View) -> Annotated[Tensor, "... N O+K*F"]:
    """For networks without a graph: the local observation and the neighbours' features, laid end to end."""
    return torch.cat([view.own, *view.nodes], -1) if len(view.nodes) else view.own


def neighbours(scene: envs.Scene, args: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Every entity's position (V, 2, B), and each agent's edges: index, distance and whether sensed, each (N, K, B).

    Edges only ever end at an agent, so a goal or an obstacle cannot relay anything.
    """
    # Goals cannot be hit, so the tuned features spend no edge on them. The slides' neighbourhood input has none either.
    with_goals = args.features == "paper" and args.information != "neighbourhood"
    entities = torch.cat([scene.pos, scene.obstacles, scene.landmarks][: 2 + with_goals])
    counts = {"graph": args.max_neighbours, "global": len(entities), "local": 0, "neighbourhood": args.neighbourhood_size}
    count, radius = counts[args.information], envs.ABSENT / 2 if args.information == "global" else args.radius
    index, distance = envs.nearest(scene.pos, entities, count, skip_self=True)
    if args.information == "neighbourhood":  # its input has a fixed width, however few entities there are
        missing = (0, 0, 0, count - index.shape[1])
        index, distance = F.pad(index, missing), F.pad(distance, missing, value=math.inf)
    return entities, index, distance, distance < radius


def polygon_turn(offsets: Annotated[Tensor, "N A 2 B"], present: Tensor, corners: int) -> Annotated[Tensor, "N 1 B"]:
    """Each agent's guess of the turn of Formation's polygon, from the offsets to the centre of those that it senses."""
    least, phase = envs.least_bearing(offsets), corners * offsets[:, :, 1].atan2(offsets[:, :, 0])
    # The agent of least bearing sets the turn. From across the ring it can be out of range; the others then average.
    average = (phase.sin() * present).sum(1, True).atan2((phase.cos() * present).sum(1, True)) / corners
    # The clamp draws that agent near the x axis, where it can hold the radius without swaying the whole polygon.
    return least.where(least < math.pi / corners, average).clamp(0, 0.36)


def claim(scene: envs.Scene, args: Any, team_size: int) -> tuple[Annotated[Tensor, "N 2 B"], Annotated[Tensor, "N B"]]:
    """Each agent shares out the places that it knows among the agents that it senses, and heads for its own share.

    This is not the assignment behind the reward: agents sense different things, so two may claim one place. In
    Coverage an agent may find every goal that it senses taken; it is then `searching`, and circles the arena's centre.
    """
    pos, (N, _, B) = scene.pos, scene.pos.shape
    radius = {"global": math.inf, "local": 0}.get(args.information, args.radius)
    count = team_size if args.information == "global" else min(team_size, CLAIM_REACH)
    index, distance = envs.nearest(pos, pos, count - 1, skip_self=True)
    itself = torch.arange(N)[:, None, None].expand(N, 1, B)
    index = torch.cat([itself, index.where(distance < radius, itself)], 1)  # (N, A, B): itself, then the nearest others
    present = F.pad(distance < radius, (0, 0, 1, 0), value=True)
    team = envs.pick(pos, index)  # (N, A, 2, B)
    if args.env_id == "coverage":
        index, distance = envs.nearest(pos, scene.landmarks, count)
        places, known = envs.pick(scene.landmarks, index), distance < radius
        known[:, :1] = True  # the nearest goal is part of the local observation
    else:
        turn: Tensor | float = 0.0
        if args.env_id == "formation":  # the polygon turns with the agents, so each lays it out from those that it senses
            turn = polygon_turn(envs.pick(pos + 0.03 * scene.vel, index) - scene.landmarks[0], present, team_size)
        places = envs.slots(args.env_id, scene.landmarks, team_size, args.arena_size, turn).expand(N, -1, -1, -1)
        known = torch.ones_like(places[:, :, 0], dtype=torch.bool)
    # Squared distances favour paths that do not cross. An unsensed agent, or an unknown place, costs the same in
    # every pairing, so it cannot sway the result.
    cost = envs.length(places[:, None] - team[:, :, None]).square().where(known[:, None], 1e4) * present[:, :, None]
    cost = F.pad(cost, (0, 0, 0, max(0, cost.shape[1] - cost.shape[2])), value=1e4)  # (N, A, P, B)
    choice = envs.match(cost.movedim(3, 1).flatten(0, 1))[:, 0].view(N, 1, B)
    searching = ~F.pad(known, (0, 0, 0, cost.shape[2] - known.shape[1])).gather(1, choice)
    place = places.gather(1, choice.clamp(max=places.shape[1] - 1)[:, :, None].expand(-1, -1, 2, -1))[:, 0]
    ahead = torch.stack([-pos[:, 1], pos[:, 0]], 1) - 0.5 * pos  # a third of a turn further round the centre
    lookout = 0.45 * args.arena_size * ahead / envs.length(ahead).clamp(min=1e-6)[:, None]
    return lookout.where(searching, place), searching[:, 0]


def near_field(offset: Tensor, velocity: Tensor, looks: tuple[tuple[float, float], ...]) -> list[Tensor]:
    """For each (time, scale): where a thing will be after that much coasting, and how close, both fading beyond `scale`.

    On the arena's scale a collision and a near miss differ by 0.01, which a small network takes very long to notice.
    """
    features = []
    for time, scale in looks:
        ahead = torch.add(offset, velocity, alpha=time) / scale  # (..., 2, B)
        closeness = (1 + envs.length(ahead).square()).reciprocal().unsqueeze(-2)
        features += [2 * closeness * ahead, closeness]
    return features


def paper_features(scene: envs.Scene, args: Any, offset: Tensor, index: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Own: v, p, goal - p. Node j: v_j - v_i, p_j - p_i, goal_j - p_i; a thing with no goal of its own is its goal."""
    to_goal = of_agents(scene.landmarks[: len(scene.pos)] - scene.pos, index) if args.env_id == "target" else 0
    return envs.local_observation(scene, args.env_id), [
        of_agents(scene.vel, index) - scene.vel[:, None],
        offset,
        offset + to_goal,
    ]


def tuned_features(
    scene: envs.Scene, args: Any, offset: Tensor, index: Tensor, team_size: int
) -> tuple[Tensor, list[Tensor], Tensor]:
    """Also returns each agent's frame: the turn or mirror image of the world that puts its goal in the first octant.

    The physics and the five moves look the same in all eight frames, so one lesson then serves eight situations.
    """
    if args.env_id == "target":
        to_goal = scene.landmarks[: len(scene.pos)] - scene.pos
        extra, their_goal = [], of_agents(to_goal, index)
    else:
        place, searching = claim(scene, args, team_size)
        to_goal, extra, their_goal = place - scene.pos, [searching[:, None]], torch.zeros_like(offset)
    sign = 1.0 - 2.0 * (to_goal < 0)  # (N, 2, B)
    swap = (to_goal[:, :1].abs() < to_goal[:, 1:].abs())[:, None]

    def framed(x: Annotated[Tensor, "N K 2 B"]) -> Tensor:
        x = x * sign[:, None]
        return torch.where(swap, x.flip(2), x)

    goal, velocity = framed(torch.stack([to_goal, scene.vel], 1)).split(1, 1)  # (N, 1, 2, B) each
    offset, closing, their_goal = framed(offset), framed(of_agents(scene.vel, index)) - velocity, framed(their_goal)
    heading, their_heading = (x / (0.3 + envs.length(x).unsqueeze(2)) for x in (goal, their_goal))
    # Times are the distance coasted per unit of speed: 0.075 in one step, 0.13 in two, 0.3 before coming to rest.
    own = [velocity, heading, *near_field(goal, -velocity, ((0, 0.05), (0.075, 0.05), (0.13, 0.15), (0.3, 0.4)))]
    nodes = [closing, their_heading, *near_field(offset, closing, ((0, 0.15), (0.075, 0.1), (0.15, 0.15), (0.25, 0.3)))]
    nodes += [x.expand_as(offset) for x in (velocity, heading)]
    # moves[a] is the world's number for the frame's action a: 1 + 2 * axis, and one more for the negative direction.
    forward, axis = (sign < 0).long(), swap[:, 0].long()
    first, second = (1 + 2 * k + forward.gather(1, k) for k in (axis, 1 - axis))
    moves = torch.cat([0 * first, first, ((first - 1) ^ 1) + 1, second, ((second - 1) ^ 1) + 1], 1)
    return torch.cat([torch.cat(own, 2)[:, 0], *extra], 1), nodes, moves


def of_agents(x: Annotated[Tensor, "N 2 B"], index: Annotated[Tensor, "N K B"]) -> Annotated[Tensor, "N K 2 B"]:
    """x of each neighbour that is an agent, and zero for the others."""
    return envs.pick(F.pad(x, (0, 0, 0, 0, 0, 1)), index.clamp(max=len(x)))


def sense(scene: envs.Scene, args: Any, team_size: int | None = None) -> tuple[View, Annotated[Tensor, "B N 5"]]:
    """Each agent's graph, and the simulator's number for each of the five actions as the agent's network numbers them."""
    (N, _, B), (entities, index, distance, sensed) = scene.pos.shape, neighbours(scene, args)
    offset = envs.pick(entities, index) - scene.pos[:, None]  # (N, K, 2, B)
    if args.features == "paper":
        own, nodes = paper_features(scene, args, offset, index)
        moves = torch.arange(5)[:, None].expand(N, 5, B)
    else:
        own, nodes, moves = tuned_features(scene, args, offset, index, team_size or N)
    is_agent, is_goal = index < N, index >= N + len(scene.obstacles)
    kind = torch.stack([is_agent, is_goal, ~(is_agent | is_goal)], 2)  # one-hot
    sensed = sensed[:, :, None]
    edges = torch.cat([*nodes, kind], 2) * sensed, distance[:, :, None].where(sensed, 0), sensed, index[:, :, None] * sensed
    return View(own.permute(2, 0, 1), *(x.permute(1, 3, 0, 2) for x in edges)), moves.permute(2, 0, 1)
