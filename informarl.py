"""InforMARL (Nayak et al., 2023): agents navigate with local sensing only, and one policy serves any number of them.

    sense (sensing.py) -> graph attention -> actor:   own observation + own node    -> move
                       -> graph attention -> critic:  the mean of all agents' nodes -> value

The slides' two equations, where e_ij is the distance from agent i to its neighbour j:

    x'_i     = W1 x_i + sum_j alpha_ij W2 x_j                            Attention
    alpha_ij = softmax_j((W3 x_i) . (W4 x_j + W5 e_ij) / sqrt(c))

All agents share one actor and one critic, which are trained by PPO (Schulman et al., 2017), as in MAPPO.
Equation numbers in this file are that paper's, unless they are marked as IA-MARL's:

    Eq. 7    L_CLIP  = mean of min(rho_t A_t, clip(rho_t, 1 - eps, 1 + eps) A_t)     actor_loss
    Eq. 9    L_CLIP, less the value's error, plus an entropy bonus                   Learner.learn, critic_loss
    Eq. 11   A_t     = delta_t + (gamma lambda) delta_{t+1} + ...                    gae
    Eq. 12   delta_t = r_t + gamma V(s_{t+1}) - V(s_t)                               gae
    Alg. 1   play, estimate advantages, descend for a few epochs                     training_loop

In reading order: flags, networks, data, losses, the learner, scoring, the loop.
Shapes: T steps, E episodes, N agents, K neighbours, A actions, H heads, C channels.
"""

import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import envs
import runlog
import sensing
import stacked
from sensing import Rollout, View, World

if TYPE_CHECKING:
    from gain import Imputer

# ---------------------------------------------------------------------------------------------------------------------
# Flags

Recipe = Literal["tuned", "paper", "crowd"]


@dataclass
class Args(envs.LossArgs, sensing.WorldArgs, runlog.RunArgs):
    """Train InforMARL: graph attention over what each agent senses, feeding PPO with shared weights."""

    recipe: Recipe = "tuned"
    """sets the other flags' defaults; --recipe paper --help shows the paper's, and crowd is for few collisions"""
    reward: Literal["own", "team"] = "own"
    """train each agent on its own term of the reward, or on the sum; scores are always the official ones"""
    time_limit_ends: bool = False
    """treat an episode's last step as a terminal state, in place of bootstrapping from the critic"""
    imputer: Literal["auto", "none", "gain", "random", "token", "mean", "interpolate", "residual"] = "auto"
    """what fills lost records; with none, advantages stop at each; auto is residual under the team reward, else none"""
    gain_hiding: float = 0.15
    """share of the arrived records that GAIN's generator must reproduce without seeing them (gain.py)"""

    num_layers: int = 1
    """rounds of attention; from the second on, agents pass on what they have gathered"""
    num_heads: int = 1
    """attention heads, averaged"""
    graph_width: int = 32
    """channels of a node"""
    hidden_size: int = 64
    """width of the actor's and critic's layers"""
    gru: bool = False
    """give actor and critic a memory"""
    layer_norm: bool = False
    """normalise each hidden layer"""

    total_timesteps: int = 500_000
    """joint environment steps per seed"""
    num_envs: int = 64
    """episodes in each rollout"""
    update_epochs: int = 3
    """passes over each rollout"""
    num_minibatches: int = 8
    """gradient steps in each pass, each on whole episodes"""
    learning_rate: float = 3e-3
    """Adam's step size"""
    anneal_lr: bool = True
    """lower the step size linearly to zero at --total-timesteps, so extending a run raises it again"""
    gamma: float = 0.9
    """the discount factor"""
    gae_lambda: float = 0.8
    """lambda of generalised advantage estimation"""
    clip_coef: float = 0.2
    """PPO's clip on the probability ratio, and on the value with --clip-vloss"""
    clip_vloss: bool = False
    """clip the value's change too"""
    ent_coef: float = 0.01
    """weight of the entropy bonus"""
    max_grad_norm: float = 10.0
    """each network's gradient is clipped to this length"""

    eval_every: int = 25_000
    """steps between rows of the log, each with an evaluation on a fifth of --eval-episodes"""
    eval_episodes: int = 500
    """episodes of the final test, which are the same for every seed and method"""

    def __post_init__(self) -> None:
        if not self.resume:  # a resumed run first gets its stored flags
            self.choose_imputer()

    def choose_imputer(self) -> None:
        if self.imputer == "auto":
            # An agent's own term survives masking, but one lost term spoils the team's sum.
            needed = self.lossy and self.reward == "team" and self.update_rule != "drop"
            self.imputer = "residual" if needed else "none"


@dataclass
class PaperArgs(Args):
    """Train InforMARL with the paper's features, reward and hyperparameters."""

    recipe: Recipe = "paper"
    features: Literal["tuned", "paper"] = "paper"
    reward: Literal["own", "team"] = "team"
    collision_weight: float = 5.0
    progress_weight: float = 0.0
    centring: float = 0.0
    gain_hiding: float = 0.0
    time_limit_ends: bool = True
    max_neighbours: int = 31  # every entity, up to 14 agents; the paper has no cap
    num_layers: int = 2
    num_heads: int = 3
    graph_width: int = 16
    gru: bool = True
    layer_norm: bool = True
    total_timesteps: int = 2_000_000
    num_envs: int = 128
    update_epochs: int = 10
    num_minibatches: int = 16
    learning_rate: float = 7e-4
    anneal_lr: bool = False
    gamma: float = 0.99
    gae_lambda: float = 0.95
    clip_vloss: bool = True


@dataclass
class CrowdArgs(Args):
    """Train InforMARL in a crowd, to collide as seldom as it can."""

    recipe: Recipe = "crowd"
    num_agents: int = 15
    num_steps: int | None = 16
    lookahead: Literal["none", "edges", "pooled"] = "pooled"
    collision_weight: float = 80.0
    max_neighbours: int = 6
    total_timesteps: int = 256_000
    num_envs: int = 32
    gamma: float = 0.98
    gae_lambda: float = 0.5
    ent_coef: float = 0.02
    eval_every: int = 32_000


RECIPES: dict[str, type[Args]] = {"tuned": Args, "paper": PaperArgs, "crowd": CrowdArgs}


def make_world(args: Args, batch: int) -> World:
    """All that this file knows of the task is in sensing.World. Return another here to train on another."""
    if args.env_id in envs.TASKS:
        return sensing.NavigationWorld(args, batch)
    import zoo
    import zoo_graph

    options = zoo.parse_options(args.env_kwargs)
    return zoo_graph.GraphWorld(args.env_id, options, batch, args.information, one_copy=args.num_envs == 1)


def example_world(args: Args) -> World:
    """One episode at its first step, from which the networks read their sizes."""
    world = make_world(args, 1)
    world.draw()
    return world


# ---------------------------------------------------------------------------------------------------------------------
# Networks


class Attention(nn.Module):
    """The slides' layer, term by term. It is computed at the agents alone: no other node receives anything.

    M counts every agent at every step of every episode. Each head has a W2 to W5 of its own, and the heads are averaged.
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.w1 = nn.Linear(width, width)
        self.w3 = nn.Linear(width, heads * width)
        self.w2 = nn.Linear(heads * width, width, bias=False)  # the heads' W2, side by side
        self.w4 = nn.Linear(width, heads * width, bias=False)
        self.w5 = nn.Linear(1, heads * width, bias=False)

    def forward(
        self,
        x_i: Annotated[Tensor, "M C"],  # each agent's node
        x_j: Annotated[Tensor, "K M C"],  # its neighbours' nodes
        e_ij: Annotated[Tensor, "K M 1"],  # their distances
        sensed: Annotated[Tensor, "K M 1"],  # False for a slot that holds no neighbour
    ) -> Annotated[Tensor, "M C"]:
        K, M, C = x_j.shape
        H = self.heads

        # alpha_ij = softmax_j((W3 x_i) . (W4 x_j + W5 e_ij) / sqrt(c)): how much agent i heeds neighbour j.
        query = self.w3(x_i).view(M, H, C)
        key = (self.w4(x_j) + self.w5(e_ij)).view(K, M, H, C)
        scores = (query * key).sum(3) / math.sqrt(C)  # (K, M, H)
        alpha = softmax_over_sensed(scores, sensed)

        # x'_i = W1 x_i + sum_j alpha_ij W2 x_j
        w2 = self.w2.weight.view(C, H, C)  # (output, head, input)
        messages = torch.einsum("ohi,kmi->kmho", w2, x_j)  # W2 x_j, for each head: (K, M, H, C)
        gathered = (alpha[..., None] * messages).sum(0)  # (M, H, C)
        return self.w1(x_i) + gathered.mean(1)


def softmax_over_sensed(scores: Annotated[Tensor, "K M _"], sensed: Tensor) -> Tensor:
    """Weights that sum to 1 over an agent's neighbours, and are all 0 if it has none."""
    # -1e9 and not -inf: an agent that senses nothing would get a softmax of NaN, and ruin the shared weights.
    return scores.masked_fill(~sensed, -1e9).softmax(0) * sensed


class FoldedAttention(Attention):
    """The same function of the same weights, with each matrix applied once for an agent and not once for each edge.

    q . (W4 x_j + W5 e_ij) = (W4' q) . x_j + (W5' q) e_ij      for the query q = W3 x_i / sqrt(c)
    sum_j alpha_ij W2 x_j  = W2 sum_j alpha_ij x_j
    """

    def __init__(self, width: int, heads: int) -> None:
        super().__init__(width, heads)
        self.require_agreement()

    def forward(self, x_i: Tensor, x_j: Tensor, e_ij: Tensor, sensed: Tensor) -> Tensor:
        C = x_i.shape[1]
        queries = (self.w3(x_i) / math.sqrt(C)).split(C, 1)  # one (M, C) for each head
        w2 = self.w2.weight.split(C, 1)  # and each head's matrices
        w4 = self.w4.weight.split(C)
        w5 = self.w5.weight.split(C)

        total = self.w1(x_i)
        for h, query in enumerate(queries):  # one head at a time, so that the products stay in the processor's cache
            scores = ((query @ w4[h]) * x_j).sum(2, keepdim=True) + (query @ w5[h]) * e_ij  # (K, M, 1)
            alpha = softmax_over_sensed(scores, sensed)
            gathered = (alpha * x_j).sum(0)  # (M, C)
            total = total.addmm(gathered, w2[h].T, alpha=1 / self.heads)  # + W2 gathered / H
        return total

    def require_agreement(self) -> None:
        """Training runs the folded form alone, so an edit to Attention.forward would otherwise do nothing."""
        layer = copy.deepcopy(self).double()
        with runlog.seeded(0):
            nodes = torch.randn(4, 8, self.w1.in_features).double()
            e_ij = torch.rand(3, 8, 1).double()
        inputs = nodes[0], nodes[1:], e_ij, e_ij < 0.6
        if not torch.allclose(Attention.forward(layer, *inputs), layer(*inputs)):
            raise runlog.UserError(
                "Attention and FoldedAttention no longer agree. Edit both, or edit Attention and return it from "
                "make_aggregation."
            )


def make_aggregation(args: Args) -> nn.Module:
    """One round of gathering. Any module with the inputs and output of Attention.forward will do (docs/extending.md)."""
    return FoldedAttention(args.graph_width, args.num_heads)


def hidden_layers(args: Args, inputs: int, width: int) -> list[nn.Module]:
    """Two rounds of Linear and ReLU, each with a LayerNorm if asked for."""
    layers: list[nn.Module] = []
    for size in inputs, width:
        layers.append(nn.Linear(size, width))
        layers.append(nn.ReLU(inplace=True))
        layers.append(nn.LayerNorm(width) if args.layer_norm else nn.Identity())
    return layers


NUM_TYPES = len(sensing.TYPES)
TYPE_WIDTH = 2  # of the learnt embedding of an entity's type


class Graph(nn.Module):
    """The slides' information aggregation: each agent's node after --num-layers rounds of attention."""

    def __init__(self, args: Args, own_size: int, node_size: int) -> None:
        super().__init__()
        self.readings = node_size - NUM_TYPES  # a neighbour's features are this many readings, then its one-hot type
        self.types = nn.Embedding(NUM_TYPES, TYPE_WIDTH)
        self.embed_own = nn.Sequential(*hidden_layers(args, own_size, args.graph_width))
        first, *rest = hidden_layers(args, self.readings + TYPE_WIDTH, args.graph_width)
        self.first = first  # these two embed a neighbour
        self.rest = nn.Sequential(*rest)
        self.layers = nn.ModuleList(make_aggregation(args) for _ in range(args.num_layers))

    def embed_neighbours(self, nodes: Annotated[Tensor, "K M F"]) -> Annotated[Tensor, "K M C"]:
        """x_j = MLP([readings, embedding of the type])."""
        # Plainly, the first layer is W [readings, one_hot @ E] + b, where E holds the embeddings. Write W as two blocks,
        # [W_readings, W_type]. Then that is [W_readings, W_type E'] [readings, one_hot] + b: one product, and no lookup.
        for_readings, for_type = self.first.get_parameter("weight").split([self.readings, TYPE_WIDTH], 1)
        folded = torch.cat([for_readings, for_type @ self.types.weight.T], 1)
        x_j = F.linear(nodes.flatten(0, 1), folded, self.first.get_parameter("bias"))
        return self.rest(x_j).unflatten(0, nodes.shape[:2])

    def forward(self, view: View) -> Annotated[Tensor, "T E N C"]:
        if len(view.nodes) == 0:  # an agent alone in its world gets one empty slot, so that even a max over slots works
            own, *edges = view
            view = View(own, *(field.new_zeros(1, *field.shape[1:]) for field in edges))

        # Steps, episodes and agents become one axis, M.
        own = view.own.flatten(0, -2)  # (M, O)
        nodes = view.nodes.flatten(1, -2)  # (K, M, F)
        e_ij = view.distance.flatten(1, -2)  # (K, M, 1)
        sensed = view.sensed.flatten(1, -2)  # (K, M, 1)

        # In the first round an agent gathers what it senses for itself.
        x_j = self.embed_neighbours(nodes)
        x_i = self.embed_own(own)
        first_layer, *later_layers = self.layers
        x_i = first_layer(x_i, x_j, e_ij, sensed).relu_()

        # In each later round a neighbour that is an agent adds its own node, so news travels one agent further.
        # A goal or an obstacle has gathered nothing, and so relays nothing.
        for layer in later_layers:
            N = view.own.shape[-2]
            is_agent = nodes[..., self.readings + sensing.TYPES.index("agent"), None]  # (K, M, 1)
            first_row = torch.arange(len(x_i), device=x_i.device) // N * N  # (M,): that of agent 0 of the same team
            sender_row = first_row + view.sender.flatten(1).clamp(max=N - 1)  # (K, M)
            rows = sender_row.flatten()
            # index_select is faster, but on a GPU its gradient adds up in any order, so a seed would not repeat.
            their_nodes = (x_i[rows] if x_i.is_cuda else x_i.index_select(0, rows)).view_as(x_j)
            with_news = x_j.addcmul(their_nodes, is_agent)  # x_j + their_nodes * is_agent
            x_i = layer(x_i, with_news, e_ij, sensed).relu_()
        return x_i.unflatten(0, view.own.shape[:-1])


class Standardiser(nn.Module):
    """(x - mean) / deviation for each input, since another's world may measure in millimetres or in miles."""

    def __init__(self, example: View) -> None:
        super().__init__()
        self.own = stacked.Moments(1, example.own.shape[-1])
        self.nodes = stacked.Moments(1, example.nodes.shape[-1])  # all slots share these, so K may change

    def learn(self, view: View, usable: Annotated[Tensor, "T E N 1"]) -> None:
        """Padding, empty slots and lost records become NaN, which the moments skip."""
        self.own.learn(view.own.where(usable, torch.nan).flatten(0, -2)[None])
        self.nodes.learn(view.nodes.where(usable & view.sensed, torch.nan).flatten(0, -2)[None])

    def forward(self, view: View) -> View:
        def standardise(x: Tensor, moments: stacked.Moments) -> Tensor:
            mean, deviation = moments()
            return ((x - mean) / deviation).clamp(-10, 10)  # a number that has hardly varied so far may yet jump

        return view._replace(own=standardise(view.own, self.own), nodes=standardise(view.nodes, self.nodes) * view.sensed)


class Network(nn.Module):
    """The actor, with a logit for each action, or the critic, with one value. Each has a graph network of its own."""

    def __init__(self, args: Args, world: World, critic: bool, graph: Callable[..., nn.Module] | None = None) -> None:
        """`graph` is for a baseline that gathers information in its own way."""
        super().__init__()
        self.critic = critic
        self.for_team = critic and args.reward == "team"  # the team has one reward, so it needs only one value
        example = world.observe()
        self.standardiser = None if world.scaled else Standardiser(example)

        if graph is None and args.information == "graph":
            graph = Graph
        self.graph = None if graph is None else graph(args, example.own.shape[-1], example.nodes.shape[-1])

        size = self.inputs(example).shape[-1]
        width = args.hidden_size
        input_norm = nn.LayerNorm(size) if args.layer_norm else nn.Identity()
        self.trunk = nn.Sequential(input_norm, *hidden_layers(args, size, width))
        self.gru = stacked.GRU(width, width) if args.gru else None
        self.norm = nn.LayerNorm(width) if args.gru and args.layer_norm else nn.Identity()
        self.head = nn.Linear(width, 1 if critic else world.num_actions)

        for layer in self.trunk:
            if isinstance(layer, nn.Linear):
                initialise(layer, gain=math.sqrt(2))
        initialise(self.head, gain=1 if critic else 0.01)  # small logits make the first policy uniform

    def inputs(self, view: View) -> Annotated[Tensor, "T E Nor1 size"]:
        if self.graph is None:
            return self.inputs_without_graph(view)
        node = self.graph(view)  # (T, E, N, C)
        if not self.critic:  # the actor is local
            return torch.cat([view.own, node], -1)

        # The critic is central. A mean over the agents has the same size for any number of them.
        pooled = node.mean(-2, keepdim=True)  # (T, E, 1, C)
        if self.for_team:
            return pooled
        return torch.cat([view.own, node, pooled.expand_as(node)], -1)

    def inputs_without_graph(self, view: View) -> Annotated[Tensor, "T E Nor1 size"]:
        """The controls of --information, which read their neighbours' features laid end to end."""
        flat = view.flat()
        if not self.critic:
            return flat
        if self.for_team:  # as in MAPPO, the critic reads every agent's input
            return flat.flatten(-2).unsqueeze(-2)
        pooled = flat.mean(-2, keepdim=True)
        return torch.cat([flat, pooled.expand_as(flat)], -1)

    def forward(self, view: View, memory: Tensor | None = None) -> tuple[Annotated[Tensor, "T E Nor1 outputs"], Tensor | None]:
        """Without `memory`, time starts at an episode's first step: no state crosses from one episode to the next."""
        if self.standardiser is not None:
            view = self.standardiser(view)
        inputs = self.inputs(view)
        T, E, N, _ = inputs.shape
        x = self.trunk(inputs.flatten(0, 2))  # 2-D: on a view of more axes, an in-place ReLU costs two copies
        if self.gru is not None:
            x, memory = self.gru(x.unflatten(0, (T, E * N)), memory)
            x = self.norm(x.flatten(0, 1))
        return self.head(x).unflatten(0, (T, E, N)), memory


def initialise(layer: nn.Linear, gain: float) -> None:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)


# ---------------------------------------------------------------------------------------------------------------------
# Data


def act(
    actor: nn.Module, view: View, memory: Tensor | None, explore: bool
) -> tuple[Annotated[Tensor, "E N 1"], Tensor | None]:
    """Each agent's action at one step: drawn from its policy, or else the likeliest."""
    logits, memory = actor(view.as_one_step(), memory)
    if explore:  # the Gumbel-max trick: the largest of logits - log(-log U) is a draw from softmax(logits)
        uniform = torch.rand_like(logits).clamp_(min=1e-20)
        logits = logits - (-uniform.log()).log()
    return logits[0].argmax(-1, keepdim=True), memory


@torch.no_grad()
def rollout(world: World, actor: nn.Module, explore: bool = True) -> Rollout:
    """Play the episodes that the world drew last."""
    return world.play(partial(act, actor, explore=explore))


class Received(NamedTuple):
    """A rollout as the learner has it. Where a record was lost, it holds the imputer's guess, or else zeros."""

    view: View
    actions: Annotated[Tensor, "T E N 1"]
    rewards: Annotated[Tensor, "T E N 1"]
    taken: Annotated[Tensor, "T E N 1"]  # the steps that are not padding
    has_future: Annotated[Tensor, "T+1 E N 1"]  # False where the agent's value is 0
    known: Annotated[Tensor, "T E N 1"]  # the steps whose delta_t can be computed
    usable: Annotated[Tensor, "T E N 1"]  # the steps that the agent may learn from


def with_blank_step(x: Annotated[Tensor, "T ..."]) -> Annotated[Tensor, "T+1 ..."]:
    """No action or reward follows the last observation."""
    return torch.cat([x, torch.zeros_like(x[:1])])


def lose_neighbourhoods(view: View, arrived: Annotated[Tensor, "T+1 E N 1"], hold: bool) -> View:
    """A lost neighbourhood is empty. What a neighbour's record says of this agent did arrive, and is kept there.

    A GRU meets no such blanks when it acts, so with `hold` it is given the last neighbourhood that arrived instead.
    """
    own, *edges = view
    edges = [field * arrived for field in edges]  # each (K, T + 1, E, N, size)
    if hold:
        time = torch.arange(len(arrived))[:, None, None, None]
        latest = (time * arrived).cummax(0).values  # the last step so far whose record arrived
        edges = [field.gather(1, latest.expand_as(field)) for field in edges]
    return View(own, *edges)


def gae(rewards: Tensor, values: Annotated[Tensor, "T+1 ..."], known: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantage estimation: how much better each action turned out than the critic expected."""
    deltas = rewards + gamma * values[1:] - values[:-1]  # Eq. 12

    # Eq. 11, summed from the end: A_t = delta_t + gamma lambda A_{t+1}. The sum stops at a delta that is not known.
    advantages = deltas * known
    for t in reversed(range(len(rewards) - 1)):
        advantages[t].addcmul_(advantages[t + 1], known[t], value=gamma * lam)
    return advantages


class Batch(NamedTuple):
    """What PPO needs beside the view, each (T, E, N or 1, 1). A weight is 1 where a step may be learnt from, else 0."""

    actions: Tensor
    log_probs: Tensor  # of those actions, before the update
    advantages: Tensor
    values: Tensor  # before the update; this and `returns` are on the critic's standardised scale
    returns: Tensor
    actor_weight: Tensor
    critic_weight: Tensor


def minibatch(view: View, batch: Batch, episodes: Tensor) -> tuple[View, Batch]:
    """Whole episodes, so that a GRU can be replayed from their first step."""
    mb_view = view.map(lambda field: field.index_select(sensing.EPISODE_AXIS, episodes))
    mb = Batch(*(field.index_select(sensing.EPISODE_AXIS, episodes) for field in batch))
    return mb_view, mb


# ---------------------------------------------------------------------------------------------------------------------
# Losses


def average(x: Tensor, weight: Tensor) -> Tensor:
    """The mean of x where the weight is 1, or 0 if it is nowhere."""
    return (x * weight).sum() / weight.sum().clamp(min=1)


def log_policy(actor: nn.Module, view: View) -> Annotated[Tensor, "A T E N 1"]:
    """log pi(a | s) for every action a. Actions come first, since a softmax over a short last axis is slow."""
    logits, _ = actor(view)
    return logits.movedim(-1, 0).log_softmax(0).unsqueeze(-1)


def of_actions(log_probs: Annotated[Tensor, "A T E N 1"], actions: Tensor) -> Annotated[Tensor, "T E N 1"]:
    """log pi(a_t | s_t) of the actions that were taken."""
    return log_probs.gather(0, actions[None])[0]


def entropy_of(log_probs: Annotated[Tensor, "A T E N 1"]) -> Annotated[Tensor, "T E N 1"]:
    return -(log_probs.exp() * log_probs).sum(0)


def actor_loss(args: Args, actor: nn.Module, view: View, batch: Batch) -> tuple[Tensor, Tensor]:
    """PPO's clipped objective and entropy bonus, negated to be descended. Also returns the entropy."""
    log_probs = log_policy(actor, view)

    # Eq. 7. rho_t says how much likelier the action is now than before the update. The clip takes away any gain from
    # moving it further than eps from 1, so several epochs on one rollout cannot carry the policy far from its data.
    ratio = (of_actions(log_probs, batch.actions) - batch.log_probs).exp()
    unclipped = ratio * batch.advantages
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef) * batch.advantages
    objective = torch.min(unclipped, clipped)

    # The bonus of Eq. 9 keeps the policy exploring.
    entropy = average(entropy_of(log_probs), batch.actor_weight)
    loss = -average(objective, batch.actor_weight) - args.ent_coef * entropy
    return loss, entropy


def critic_loss(args: Args, critic: nn.Module, view: View, batch: Batch) -> Tensor:
    """The value's error in Eq. 9. As in MAPPO it is Huber's loss: half the square, but linear beyond 10."""
    values, _ = critic(view)
    loss = F.huber_loss(values, batch.returns, reduction="none", delta=10)
    if args.clip_vloss:  # as for the actor, nothing is gained by moving further than eps from the old value
        held = values.clamp(batch.values - args.clip_coef, batch.values + args.clip_coef)
        held_loss = F.huber_loss(held, batch.returns, reduction="none", delta=10)
        loss = torch.maximum(loss, held_loss)
    return average(loss, batch.critic_weight)


# ---------------------------------------------------------------------------------------------------------------------
# The learner

UNLIKELY = math.log(0.005)  # a log-probability; see Learner.prepare


class Learner(nn.Module):
    """One seed: its actor and critic, their optimiser, the scale of its returns and, on a lossy link, its imputer.

    A network that you attach here, or to the actor or critic, is trained, clipped and saved with them.
    """

    logged: tuple[str, ...] = (
        "losses/policy_loss",
        "losses/value_loss",
        "losses/entropy",
        "charts/usable_share",
        "charts/imputation_rmse",
    )

    @staticmethod
    def make_network(args: Any, world: World, critic: bool) -> nn.Module:
        return Network(args, world, critic)

    def __init__(self, args: Args) -> None:
        super().__init__()
        self.args = args
        world = example_world(args)
        self.actor = self.make_network(args, world, critic=False)
        self.critic = self.make_network(args, world, critic=True)
        self.moments = stacked.Moments(1, 1)  # the running mean and deviation of the returns
        self.learning_rate = torch.tensor(args.learning_rate)  # a tensor, so that a CUDA graph sees it fall
        self.stats = nn.Buffer(torch.zeros(max(len(self.logged), len(Learner.logged))))  # the latest of each `logged`

        own_size = world.observe().own.shape[-1]
        self.num_actions = world.num_actions
        self.link = envs.Link.from_flags(args, world.names, world.episode_length or 2)
        self.records = envs.Records([own_size], [world.num_actions])  # of one agent
        self.imputer = make_imputer(args, self.records)

    @cached_property
    def optimisers(self) -> dict[str, stacked.Adam]:
        """One for each network. They are made on first use, by when a subclass has attached its own networks."""
        networks = defaultdict(list)
        for name, weight in self.named_parameters():
            owner = name.split(".")[0]
            if weight.requires_grad and owner != "imputer":  # an imputer trains itself
                networks[owner].append(weight)

        # Each gradient is clipped on its own, so that a large error of the critic cannot slow the actor.
        optimisers = {}
        for owner, weights in networks.items():
            optimisers[owner] = stacked.Adam(stacked.flatten(weights), self.learning_rate, self.args.max_grad_norm, eps=1e-5)
        return optimisers

    def record(self, name: str, value: Tensor) -> None:
        """Keep a number for the log. It stays in a tensor, since a CUDA graph cannot hand it to Python."""
        self.stats[self.logged.index(name)] = value.detach()

    @torch.no_grad()
    def receive(self, sent: Rollout, train_imputer: bool = True) -> Received:
        """Step 2 of the loop: lose records, then fill the holes. No lost value gets past this function."""
        taken = sent.acted[:-1]
        has_future = sent.acted if self.args.time_limit_ends else sent.live
        if not self.link.lossy:
            return Received(sent.view, sent.actions, sent.rewards, taken, has_future, known=taken, usable=taken)
        T, E, N, _ = sent.rewards.shape
        rule = self.args.update_rule

        # An agent's record of a step is its observation, its neighbourhood, its action and its reward.
        acted = sent.acted[..., 0].transpose(0, 1)  # the link has episodes first
        arrivals = self.link.arrivals(acted)  # (E, T + 1, N)
        arrived = arrivals.transpose(0, 1)[..., None]  # (T + 1, E, N, 1)

        truth = self.pack(sent)
        exists = self.records.exists(sent.acted.flatten(1, 2).transpose(0, 1))  # (E * N, T + 1, columns)
        exists = exists.transpose(0, 1).unflatten(1, (E, N)).contiguous()
        table = self.records.lose(truth, exists, arrived, self.link)  # a lost value is now NaN

        filled = self.fill(table, exists, train_imputer)
        if self.imputer is not None:  # this score is the only use of the true values
            self.record("charts/imputation_rmse", average((filled - truth).square(), table.isnan()).sqrt())
        own, actions, rewards = self.unpack(filled)

        view = sent.view
        if self.link.loses("observation"):
            view = lose_neighbourhoods(view, arrived, hold=self.args.gru)
        view = view._replace(own=own)

        if self.imputer is not None:  # every delta_t can be computed, if only from guesses
            usable = taken if rule == "all" else taken & arrived[:T]
            return Received(view, actions, rewards, taken, has_future, known=taken, usable=usable)

        # Without an imputer, delta_t needs the agent's records of steps t and t + 1, as in IA-MARL's Eq. 15.
        known = self.link.usable(arrivals, acted, rule).transpose(0, 1)[:T, ..., None]
        if self.args.reward == "team" and self.link.loses("reward"):  # the sum needs every agent's term
            known = known & arrived[:T].all(2, keepdim=True)
        return Received(view, actions, rewards, taken, has_future, known=known, usable=known)

    def pack(self, sent: Rollout) -> Annotated[Tensor, "T+1 E N columns"]:
        """Each agent's records as a table of its own, as if it were a team of one. One imputer then serves any team."""
        one_hot = (sent.actions == torch.arange(self.num_actions)).float()
        actions = with_blank_step(one_hot)
        rewards = with_blank_step(sent.rewards)
        return self.records.pack(sent.view.own.unsqueeze(-2), actions.unsqueeze(-2), rewards)

    def unpack(self, table: Annotated[Tensor, "T+1 E N columns"]) -> tuple[Tensor, Tensor, Tensor]:
        own, one_hot, rewards = self.records.unpack(table)
        actions = one_hot[:-1].squeeze(-2).argmax(-1, keepdim=True)
        return own.squeeze(-2), actions, rewards[:-1]

    def fill(self, table: Annotated[Tensor, "T+1 E N columns"], exists: Tensor, train_imputer: bool) -> Tensor:
        """Replace each NaN by the imputer's guess, or else by 0."""
        if self.imputer is None:
            return table.nan_to_num()
        # An imputer takes (seeds, episodes, steps, columns). Here each agent's table counts as an episode.
        x = table.flatten(1, 2).transpose(0, 1)[None]
        exists = exists.flatten(1, 2).transpose(0, 1)[None]
        if train_imputer:
            with torch.enable_grad():
                self.imputer.learn(x, exists)
        filled = self.imputer.fill(x, exists)
        return filled[0].transpose(0, 1).view_as(table)

    @torch.no_grad()
    def prepare(self, received: Received) -> tuple[View, Batch]:
        """Step 3 of the loop: advantages and returns.

        Values and old log-probabilities are computed here, from what arrived. The agents' own would leak what did not.
        """
        args = self.args
        view, actions, rewards, taken, has_future, known, usable = received
        for module in self.modules():
            if isinstance(module, Standardiser):
                module.learn(view.without_last_step(), usable)

        critic_weight = usable
        if args.reward == "team":  # one reward and one value for all: the N axis shrinks to 1
            rewards = rewards.sum(2, keepdim=True)
            has_future = has_future.any(2, keepdim=True)
            known = known.any(2, keepdim=True)
            critic_weight = usable.any(2, keepdim=True)

        # The critic predicts standardised returns, so that one learning rate suits any scale of reward.
        mean, deviation = self.moments()
        standardised, _ = self.critic(view)
        values = mean + deviation * standardised  # (T + 1, E, N or 1, 1), in units of reward
        values = values.where(has_future, 0)

        advantages = gae(rewards, values, known.float(), args.gamma, args.gae_lambda)
        values = values[:-1]
        returns = advantages + values

        # The new returns update the scale (NaN is skipped), and the critic's targets are put on it.
        self.moments.learn(returns.where(critic_weight, torch.nan).reshape(1, -1, 1), decay=0.99)
        mean, deviation = self.moments()
        values = (values - mean) / deviation
        returns = (returns - mean) / deviation

        # Advantages are standardised over this rollout alone.
        advantages = advantages - average(advantages, usable)
        spread = average(advantages.square(), usable).sqrt()
        advantages = advantages / (spread + 1e-5)

        view = view.without_last_step()
        log_probs = of_actions(log_policy(self.actor, view), actions)
        self.record("charts/usable_share", average(usable.float(), taken))
        if self.link.lossy and args.gru:
            # A memory rebuilt across holes is not the one that acted, and may all but rule out the action that was
            # taken. PPO would push its logit down without end, until the policy collapsed. Such steps are left out.
            usable = usable & (log_probs > UNLIKELY)
            log_probs = log_probs.clamp(min=UNLIKELY)
        return view, Batch(actions, log_probs, advantages, values, returns, usable.float(), critic_weight.float())

    def learn(self, received: Received) -> None:
        """Steps 3 and 4 of the loop: estimate the advantages once, then descend Eq. 9 for a few epochs."""
        args = self.args
        view, batch = self.prepare(received)
        for _ in range(args.update_epochs):
            shuffled = torch.rand(args.num_envs, device=batch.actions.device).argsort()
            for episodes in shuffled.tensor_split(args.num_minibatches):
                mb_view, mb = minibatch(view, batch, episodes)
                policy_loss, entropy = actor_loss(args, self.actor, mb_view, mb)
                value_loss = critic_loss(args, self.critic, mb_view, mb)
                self.descend(policy_loss + value_loss)  # the two share no weight, so each gets only its own gradient
        self.record("losses/policy_loss", policy_loss)
        self.record("losses/value_loss", value_loss)
        self.record("losses/entropy", entropy)

    def descend(self, loss: Tensor) -> None:
        """One step of Adam for each network. Its weights lie in one row, so its gradient is laid out as one too."""
        loss.backward()
        for adam in self.optimisers.values():
            if all(weight.grad is None for weight in adam.params):  # no loss has used this network
                continue
            parts = []
            for weight in adam.params:
                if weight.grad is None:  # this loss did not use it, so its momentum must not move it either
                    weight.grad = torch.zeros_like(weight)
                    adam.mean.narrow(1, int(weight.storage_offset()), weight.numel()).zero_()
                parts.append(weight.grad.flatten())
                weight.grad = None
            adam.descend(torch.cat(parts)[None])


def make_imputer(args: Args, records: envs.Records) -> Imputer | None:
    """All agents share one imputer. It sees one agent's records at a time."""
    if not args.lossy or args.imputer == "none" or args.update_rule == "drop":
        return None
    import imputers  # only now, so that a copy of this script runs without that file

    return imputers.make(args.imputer, 1, records.owner, hiding=args.gain_hiding)


# ---------------------------------------------------------------------------------------------------------------------
# Scoring

Scores = dict[str, Tensor]


def play_greedily(actor: nn.Module, world: World) -> Scores:
    """The world's own metrics when each agent takes its likeliest action."""
    rollout(world, actor, explore=False)
    return world.metrics()


AGENTS_AT_ONCE = 4096  # so that memory stays flat, however many episodes are scored


def evaluate(actor: nn.Module | None, args: Args, episodes: int, seed: int) -> Scores:
    """The actor's mean scores on the episodes that `seed` picks in the world of `args`. None scores its yardsticks."""
    batch = max(1, AGENTS_AT_ONCE // args.num_agents) if args.env_id in envs.TASKS else args.num_envs
    args = copy.copy(args)
    args.num_steps = None  # whole episodes, however short those of training are
    if actor is not None and torch.get_default_device().type != "cpu":
        actor = copy.deepcopy(actor).cpu()  # a GPU would draw other episodes from the same seed
    parts = []
    with torch.device("cpu"), runlog.seeded(seed), runlog.matmul_precision(fast=False):
        for done in range(0, episodes, batch):
            world = make_world(args, min(batch, episodes - done))
            world.draw()
            with torch.random.fork_rng([]):  # a yardstick's random actions must not shift the later layouts
                parts.append(world.yardsticks() if actor is None else play_greedily(actor, world))

    means = {}
    for name in parts[0]:
        means[name] = torch.cat([part[name] for part in parts]).nanmean()  # NaN: that agent was not in that episode
    return means


def stream(args: Args, k: int, purpose: str, iteration: int = 0) -> int:
    """Seed k of a run draws the same numbers as a run of its own with --seed raised by k, and so does a resumed run."""
    purposes = ("start", "train", "score")
    return hash((args.seed + k, purposes.index(purpose), iteration)) % 2**32


def by_seed(rows: list[Scores]) -> Scores:
    """Each seed's scores -> each score's value for every seed."""
    return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}


def evaluate_seeds(args: Args, actors: Sequence[nn.Module | None], episodes: int, seed: int) -> Scores:
    return by_seed([evaluate(actor, args, episodes, seed) for actor in actors])


# ---------------------------------------------------------------------------------------------------------------------
# The loop. The functions that it calls for checks, logs and checkpoints follow it.


@runlog.entry_point
def train(args: Args) -> dict[str, Any]:
    """Train --num-seeds policies into a run folder, and return its summary."""
    return training_loop(args, Learner, "informarl")


def training_loop(args: Args, learner_class: type[Learner], script: str) -> dict[str, Any]:
    """A baseline runs this with its own Learner, and the name of its own script."""
    runlog.require_script(args, script)
    args.choose_imputer()
    check(args)
    with runlog.checking_input():
        learners = make_learners(args, learner_class)
        world = make_world(args, args.num_envs)
        world.draw()  # an arena with no room is refused now, before there is a run folder
    total_steps = args.total_timesteps
    if world.episode_length is not None:  # a whole number of rollouts, so that the learning rate ends at zero
        steps_per_rollout = args.num_envs * world.episode_length
        total_steps = math.ceil(total_steps / steps_per_rollout) * steps_per_rollout
    iteration = 0
    steps = [0] * args.num_seeds  # where episodes vary in length, one seed spends its budget before another
    training_return = torch.zeros(args.num_seeds)

    def play_episodes(k: int) -> Rollout:
        sent = rollout(world, learners[k].actor)
        training_return[k] = world.returns().mean()
        return sent

    # With --cuda-graphs each step of each seed is recorded once, and then replayed. Otherwise capture changes nothing.
    graphs = args.cuda_graphs and training_return.is_cuda
    play = [stacked.capture(partial(play_episodes, k), graphs) for k in range(args.num_seeds)]
    receive = [stacked.capture(learner.receive, graphs) for learner in learners]
    learn = [stacked.capture(learner.learn, graphs) for learner in learners]

    def save() -> dict[str, Any]:
        return state_of(learners) | {"iteration": iteration, "steps": list(steps)}

    def load(state: dict[str, Any]) -> None:
        nonlocal iteration
        restore(learners, state)
        iteration = state["iteration"]
        steps[:] = state["steps"]

    actors = [learner.actor for learner in learners]
    with runlog.Run(script, args, save, partial(probe, args, actors), load) as run:
        while min(steps) < total_steps:
            previous_step = min(steps)
            for k, learner in enumerate(learners):  # one after another: each seed has enough samples to fill a core
                if steps[k] >= total_steps:
                    continue
                runlog.set_seed(stream(args, k, "train", iteration))
                share_left = 1 - steps[k] / total_steps if args.anneal_lr else 1
                learner.learning_rate.fill_(args.learning_rate * share_left)

                with run.timed("sampling"):
                    # 1. The agents play fresh episodes, each on what it senses itself. Nothing is lost yet.
                    world.draw()
                    sent = play[k]()
                    steps[k] += int(sent.acted.any(2).sum())
                with run.timed("learning"):
                    # 2. Their records travel to the learner. On a lossy link some never arrive, and are imputed.
                    received = receive[k](sent)
                    # 3. The critic turns rewards into advantages (Eqs. 11 and 12).
                    # 4. Actor and critic take a few epochs of minibatch steps (Eqs. 7 and 9).
                    with envs.without_default_device():
                        learn[k](received)

            # 5. Now and then, score the policies without exploration, and save them.
            iteration += 1
            step = min(steps)
            if step // args.eval_every > previous_step // args.eval_every or step >= total_steps:
                log(run, learners, step, training_return)
            finite = torch.stack([learner.stats for learner in learners]).isfinite().all(1)
            run.tick(step, finite)

        run.save()
        scores = final_scores(args, learners, world)
        yardsticks = evaluate_seeds(args, [None] * args.num_seeds, args.eval_episodes, envs.TEST_SEED)
        return run.finish(sum(steps), scores, yardsticks)


def make_learners(args: Args, learner_class: type[Learner]) -> list[Learner]:
    learners = []
    for k in range(args.num_seeds):
        runlog.set_seed(stream(args, k, "start"))
        learner = learner_class(args)
        stacked.require_registered(learner)
        for name in stacked.networks(learner):
            if not name.startswith("imputer"):  # its weights are no nn.Parameter, so no optimiser would be made for them
                raise runlog.UserError(f"`{name}` is a stacked.MLP, which this script cannot train. Use torch.nn's layers.")
        for name, value in vars(learner).items():
            if isinstance(value, torch.optim.Optimizer) and learner_class.descend is Learner.descend:
                raise runlog.UserError(
                    f"`{name}` would never take a step. To use your own optimiser, replace Learner.descend."
                )
        learners.append(learner)
    return learners


def log(run: runlog.Run, learners: list[Learner], step: int, training_return: Tensor) -> None:
    """One row for each seed (docs/runs.md)."""
    args = learners[0].args
    for learner in learners:
        for name, adam in learner.optimisers.items():
            stacked.require_in_row(name, adam)

    with run.timed("evaluating"):
        row = {"charts/episodic_return": training_return}
        for column, name in enumerate(learners[0].logged):
            row[name] = torch.stack([learner.stats[column] for learner in learners])
        if learners[0].imputer is None:
            row.pop("charts/imputation_rmse", None)

        speed = step * args.num_seeds / (run.seconds["sampling"] + run.seconds["learning"])
        row["charts/SPS"] = torch.full_like(training_return, speed)
        row["charts/learning_rate"] = torch.stack([learner.learning_rate for learner in learners])

        actors = [learner.actor for learner in learners]
        for name, score in evaluate_seeds(args, actors, math.ceil(args.eval_episodes / 5), envs.LOG_SEED).items():
            row[f"eval/{name}"] = score
        run.log(step, row)


def final_scores(args: Args, learners: list[Learner], world: World) -> Scores:
    for learner in learners:
        steps_seen = learner.moments.sums[0]
        if steps_seen == 0:
            raise runlog.UserError(
                "Not a single step was usable, so nothing was learnt. Lose fewer records, or use an --imputer."
            )

    scores = evaluate_seeds(args, [learner.actor for learner in learners], args.eval_episodes, envs.TEST_SEED)
    if learners[0].imputer is not None:  # it is scored on episodes that it never learns from
        errors = []
        for k, learner in enumerate(learners):
            runlog.set_seed(stream(args, k, "score"))
            world.draw()
            learner.receive(rollout(world, learner.actor), train_imputer=False)
            errors.append(learner.stats[learner.logged.index("charts/imputation_rmse")])
        scores["imputation_rmse"] = torch.stack(errors)
    return scores


def check(args: Args) -> None:
    """Refuse what cannot work, and name the flags that do nothing, before any training."""
    for names in (
        "num_seeds num_agents radius num_layers num_heads graph_width hidden_size",
        "total_timesteps num_envs update_epochs num_minibatches eval_every eval_episodes",
        "learning_rate clip_coef max_grad_norm",
    ):
        runlog.require(args, names, "above 0", lambda x: x > 0)
    runlog.require(
        args, "seed num_obstacles collision_weight progress_weight centring ent_coef", "0 or more", lambda x: x >= 0
    )
    runlog.require(args, "gamma gae_lambda", "between 0 and 1", lambda x: 0 <= x <= 1)
    runlog.require(args, "gain_hiding", "0 or more, and below 1", lambda x: 0 <= x < 1)
    runlog.require(args, "max_neighbours neighbourhood_size", "from 1 to 31", lambda x: 0 < x < envs.CANDIDATES)
    runlog.require(args, "num_steps", f"from 1 to {envs.EPISODE_LENGTH}", lambda x: 0 < x <= envs.EPISODE_LENGTH)
    runlog.require(args, "max_places", f"from 1 to {sensing.TEAM_REACH}", lambda x: 0 < x <= sensing.TEAM_REACH)
    runlog.require(args, "num_minibatches", f"at most --num-envs, {args.num_envs}", lambda x: x <= args.num_envs)
    if args.lossy and args.imputer == "none" and args.update_rule == "all":
        raise runlog.UserError("--update-rule all learns from lost steps too, so it needs an --imputer to fill them.")

    with runlog.checking_input():
        world = example_world(args)
    if args.env_id not in envs.TASKS and args.information == "graph" and args.num_layers > 1:
        if "num_layers" in vars(args)["written"]:
            raise runlog.UserError(f"{args.env_id} does not say who a neighbour is, so none can relay. Use --num-layers 1.")
        args.num_layers = 1
    steps = args.num_envs * (world.episode_length or 1)
    runlog.require(args, "total_timesteps", f"at least {steps}, the steps of a single update", lambda x: x >= steps)
    if args.cuda_graphs and not world.capturable:
        raise runlog.UserError("--cuda-graphs cannot record this world, since each of its steps uses the CPU. Leave it out.")

    # The largest tensor is one layer's output for every edge of a rollout.
    K, _, N, _ = world.observe().nodes.shape
    width = max(K * args.num_heads * args.graph_width, args.hidden_size)
    runlog.require_memory(4 * steps * N * width, "Lower --num-envs or --num-agents.")

    idle = sensing.idle_flags(args)
    if args.information != "graph":
        idle |= dict.fromkeys(["num_layers", "num_heads", "graph_width"], "it is for --information graph")
    if not args.lossy:
        idle |= dict.fromkeys(["burst_length", "lose", "update_rule"], "no records are lost")
    if args.imputer not in ("none", type(args).imputer) and (not args.lossy or args.update_rule == "drop"):
        idle["imputer"] = "--update-rule drop imputes nothing" if args.lossy else "no records are lost"
    if args.imputer != "gain" or not args.lossy or args.update_rule == "drop":
        idle["gain_hiding"] = "this run has no GAIN"
    runlog.name_idle_flags(args, idle)


# ---------------------------------------------------------------------------------------------------------------------
# Checkpoints


def state_of(learners: list[Learner]) -> dict[str, Any]:
    return {
        "learners": [learner.state_dict() for learner in learners],
        "optimisers": [nn.ModuleList(learner.optimisers.values()).state_dict() for learner in learners],
    }


def restore(learners: list[Learner], state: dict[str, Any]) -> None:
    for k, learner in enumerate(learners):
        run_dir = str(learner.args.run_dir)
        load_weights(learner, state["learners"][k], run_dir)
        if "optimisers" in state:
            load_weights(nn.ModuleList(learner.optimisers.values()), state["optimisers"][k], run_dir)
        else:  # formats 1 and 2
            runlog.migrate_adam(state["adam"][k], learner.optimisers.values())


def load_weights(module: nn.Module, tensors: dict[str, Tensor], run_dir: str) -> None:
    """Every tensor must have a place of its shape, and every place a tensor."""
    ours = {name: tensor.shape for name, tensor in module.state_dict().items()}
    theirs = {name: tensor.shape for name, tensor in tensors.items()}
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            raise runlog.other_code(run_dir, f"its networks differ at {name}")
    module.load_state_dict(tensors)


def probe(args: Args, actors: list[nn.Module]) -> dict[str, Tensor]:
    """What the world and each seed's policy answer to fixed inputs. Code that answers otherwise did not train this run."""
    with runlog.seeded(0), torch.device("cpu"):  # every machine has a CPU, and draws the same numbers on it
        world = example_world(args)
        answers = world.probe()

        # Two steps of made-up readings, so that a GRU's memory counts, and so does every slot.
        view = world.observe().map(lambda field: torch.stack([field, field], sensing.TIME_AXIS))
        view = view._replace(
            own=torch.randn(view.own.shape),
            nodes=torch.randn(view.nodes.shape),
            distance=torch.rand(view.distance.shape),
            sensed=torch.rand(view.sensed.shape) < 0.8,
        )
        for k, actor in enumerate(actors):
            logits, _ = copy.deepcopy(actor).cpu().eval()(view)
            answers[f"policy of seed {k}"] = logits[:, 0, :8]  # a few agents are enough
    return answers


def load_actors(
    saved: dict[str, Any], run_dir: str, schema: type[Args] | None = None, learner_class: type[Learner] | None = None
) -> tuple[Args, list[nn.Module]]:
    """The flags of an opened checkpoint, and every seed's actor. A baseline passes its own flags and Learner."""
    schema = schema or RECIPES[saved["args"]["recipe"]]
    names = {field.name for field in dataclasses.fields(schema)}
    args = schema(**{name: value for name, value in saved["args"].items() if name in names})
    vars(args).update(saved["args"])  # a variant may have more flags

    actors = []
    with runlog.seeded(0), runlog.checking_input():  # the caller's random numbers stay as they were
        world = example_world(args)
        for tensors in saved["state"]["learners"]:
            actor = (learner_class or Learner).make_network(args, world, critic=False)
            weights = {name.removeprefix("actor."): x for name, x in tensors.items() if name.startswith("actor.")}
            load_weights(actor, weights, run_dir)
            actors.append(actor)
    runlog.check_probe(saved, partial(probe, args, actors), run_dir)
    return args, actors


def main() -> None:
    # --recipe is read first, since it sets the other flags' defaults. A misspelt one is left for the parser to name.
    recipe = runlog.peek("recipe") or "tuned"
    runlog.cli(train, RECIPES.get(recipe, RECIPES["tuned"]))


if __name__ == "__main__":
    main()
