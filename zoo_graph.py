"""A PettingZoo environment whose agents observe their neighbours, as a world for informarl.py (docs/pettingzoo.md).

    GraphBridge    zoo.Bridge, which plays flat observations, taught to lay a graph out flat
    GraphWorld     the sensing.World that the learner meets

Shapes: B episodes, T steps, N agents, K slots for neighbours, O own features, F features of a neighbour.
"""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

import envs
import sensing
import zoo
from envs import UserError
from sensing import Rollout, View

EXPECTED = "Dict(own=Box(shape=(O,)), neighbours=Box(shape=(K, F)), sensed=MultiBinary(K))"


def graph_sizes(space: Any) -> tuple[int, int, int] | None:
    """O, K and F, or None if the space is not the expected one."""
    if not isinstance(space, spaces.Dict) or space.keys() != {"own", "neighbours", "sensed"}:
        return None
    own, neighbours, sensed = space["own"], space["neighbours"], space["sensed"]
    if not (isinstance(own, spaces.Box) and isinstance(neighbours, spaces.Box) and isinstance(sensed, spaces.MultiBinary)):
        return None
    if len(own.shape) != 1 or len(neighbours.shape) != 2 or sensed.shape != neighbours.shape[:1] or 0 in own.shape:
        return None
    return own.shape[0], neighbours.shape[0], neighbours.shape[1]


def flatten(observation: Mapping[str, Any], own_size: int, node_size: int) -> Annotated[np.ndarray, "O+K*(F+1)"]:
    """The own features, and then each slot's with its `sensed` behind them. So padding with zeros adds empty slots."""
    own = np.asarray(observation["own"])
    sensed = np.asarray(observation["sensed"]) != 0
    neighbours = np.asarray(observation["neighbours"])
    if neighbours.size == 0:
        neighbours = neighbours.reshape(0, node_size)
    if own.shape != (own_size,) or sensed.ndim != 1 or neighbours.shape != (len(sensed), node_size):
        shapes = f"{own.shape}, {neighbours.shape} and {sensed.shape}"
        raise ValueError(
            f"own, neighbours and sensed must have the shapes ({own_size},), (K, {node_size}), (K,), not {shapes}"
        )

    flat = np.zeros(own_size + len(sensed) * (node_size + 1), np.float32)
    flat[:own_size] = own
    slots = flat[own_size:].reshape(len(sensed), node_size + 1)
    slots[sensed, :node_size] = neighbours[sensed]  # an empty slot may hold anything, even NaN, and stays zero here
    slots[:, node_size] = sensed
    return flat


class GraphBridge(zoo.Bridge):
    memory: Tensor | None = None  # the policy's, during the episodes that are under way

    def read_spaces(self, env: Any) -> None:
        found = set()
        for agent in getattr(env, "possible_agents", None) or ():
            observed, chosen = env.observation_space(agent), env.action_space(agent)
            sizes = graph_sizes(observed)
            if sizes is None or not isinstance(chosen, spaces.Discrete):
                raise UserError(
                    f"InforMARL needs observations of {EXPECTED} and Discrete actions. {agent} of {self.env_id} has "
                    f"{' '.join(str(observed).split())} and {chosen}. Wrap it as docs/pettingzoo.md shows."
                )
            self.own_size, _, self.node_size = sizes
            self.num_actions, self.first_action = int(chosen.n), int(chosen.start)
            found.add((self.own_size, self.node_size, self.num_actions, self.first_action))
        if len(found) > 1:
            raise UserError(f"The agents of {self.env_id} share one policy, so give them all the same O, F and actions.")
        super().read_spaces(env)

    def flatten(self, space: Any, observation: Any) -> np.ndarray:
        return flatten(observation, self.own_size, self.node_size)

    def wave(self, policy: envs.Policy, seeds: list[int], first: int) -> list[zoo.Row]:
        self.memory = None
        return super().wave(policy, seeds, first)


class GraphWorld:
    """Such a world tells neither distances nor senders, so attention reads `neighbours` alone, in one round."""

    episode_length: int | None = None
    scaled = False
    capturable = False

    def __init__(self, env_id: str, kwargs: dict[str, Any], batch: int, information: str, one_copy: bool) -> None:
        if information == "neighbourhood":
            raise UserError(f"{env_id} does not say which neighbours are nearest. Use --information graph, local or global.")
        self.bridge = GraphBridge(env_id, kwargs, batch, one_copy)
        self.names = self.bridge.names
        self.num_actions = self.bridge.num_actions
        self.local = information == "local"

    def as_view(self, flat: Annotated[Tensor, "... N O+K*(F+1)"]) -> View:
        own_size, node_size = self.bridge.own_size, self.bridge.node_size
        slots = flat[..., own_size:].unflatten(-1, (-1, node_size + 1)).movedim(-2, 0)  # (K, ..., N, F + 1)
        if self.local:
            slots = slots[:0]
        sensed = slots[..., node_size:] != 0
        nodes = F.pad(slots, (0, len(sensing.TYPES) - 1))  # `sensed` and these zeros are a one-hot type, the same for all
        nothing = torch.zeros(sensed.shape)
        return View(flat[..., :own_size], nodes, distance=nothing, sensed=sensed, sender=nothing.long())

    def draw(self) -> None:
        self.seeds = self.bridge.draw_seeds()

    def observe(self) -> View:
        return self.as_view(torch.zeros(self.bridge.batch, len(self.names), max(self.bridge.obs_sizes)))

    def flat_policy(self, policy: sensing.Policy) -> envs.Policy:
        """The policy as a Bridge calls it: from flat observations to one-hot actions."""

        def act(obs: Annotated[Tensor, "N O+K*(F+1) B"]) -> Annotated[Tensor, "N A B"]:
            action, self.bridge.memory = policy(self.as_view(obs.permute(2, 0, 1)), self.bridge.memory)
            return (action == torch.arange(self.num_actions)).float().permute(1, 2, 0)

        return act

    def play(self, policy: sensing.Policy) -> Rollout:
        self.episodes = self.bridge.play(self.flat_policy(policy), self.seeds)
        obs, one_hots, rewards, acted, live = (field.transpose(0, 1) for field in self.episodes)  # time first
        actions = one_hots[:-1].argmax(-1, keepdim=True)
        return Rollout(self.as_view(obs), actions, rewards[:-1, ..., None], acted[..., None], live[..., None])

    def each_return(self) -> Annotated[Tensor, "B N"]:
        """NaN for an agent that took no part in that episode."""
        return self.episodes.rewards.sum(1).where(self.episodes.acted.any(1), torch.nan)

    def returns(self) -> Annotated[Tensor, "B"]:
        return self.each_return().nanmean(1)

    def metrics(self) -> dict[str, Annotated[Tensor, "B"]]:
        scores = {"return": self.returns()}
        for name, of_agent in zip(self.names, self.each_return().T, strict=True):
            scores[f"return/{name}"] = of_agent
        return scores

    def yardsticks(self) -> dict[str, Annotated[Tensor, "B"]]:
        def at_random(view: View, memory: Tensor | None) -> tuple[Tensor, None]:
            return torch.randint(self.num_actions, (*view.own.shape[:2], 1)), None

        self.play(at_random)
        return {"random_return": self.returns()}

    def probe(self) -> dict[str, Tensor]:
        """Another's world may draw from any generator, so its answers need not repeat."""
        return {}
