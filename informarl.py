"""InforMARL: agents navigate with local sensing only, and one policy serves any number of them.

    sense (sensing.py) -> graph attention -> actor:   own observation + own node  -> move
                       -> graph attention -> critic:  the mean of all agents' nodes -> value      trained by MAPPO

    x'_i = W1 x_i + sum_j alpha_ij W2 x_j                                  Attention
    alpha_ij = softmax_j((W3 x_i) . (W4 x_j + W5 e_ij) / sqrt(c))          e_ij is the distance from i to j

Shapes: T steps, E episodes, N agents, K neighbours, H heads, C channels. All agents share one actor and one critic.
There are two recipes on this one architecture: Args is `tuned`, and PaperArgs lists all that `paper` sets otherwise.
"""

import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import envs
import runlog
import sensing
import stacked
from sensing import View

UNLIKELY = math.log(0.005)  # a log-probability; see Learner.prepare


@dataclass
class Args(runlog.RunArgs):
    """Train InforMARL: graph attention over what each agent senses, feeding PPO with shared weights."""

    env_id: Literal["target", "coverage", "formation", "line"] = "target"
    """the task"""
    num_agents: int = 3
    """agents in training; play.py tests any other number"""
    num_obstacles: int = 3
    """obstacles in each episode"""
    random_obstacles: bool = False
    """draw each episode's number of obstacles from 0 to --num-obstacles"""
    arena_size: float = 1.0
    """agents start within this distance of the centre along each axis"""
    radius: float = 1.0
    """how far an agent senses"""
    information: Literal["graph", "global", "local", "neighbourhood"] = "graph"
    """the graph, or a control without one that reads every entity (with --gru, RMAPPO), none, or the nearest few"""
    neighbourhood_size: int = 3
    """how many entities --information neighbourhood reads"""
    recipe: Literal["tuned", "paper"] = "tuned"
    """sets the defaults of the flags below; --recipe paper --help shows the paper's"""

    features: Literal["tuned", "paper"] = "tuned"
    """how readings become inputs (sensing.py)"""
    reward: Literal["own", "team"] = "own"
    """train each agent on its own term of the reward, or on the sum; scores are always the official ones"""
    collision_weight: float = 10.0
    """the cost of a collision in training; it is scored at 5"""
    centring: float = 5.0
    """in Formation, a further bonus in training: this much at a place's centre, falling to 0 at its rim"""
    time_limit_ends: bool = False
    """treat step 25 as a terminal state, in place of bootstrapping from the critic"""
    max_neighbours: int = 5
    """an agent attends to at most this many of the entities within its radius, nearest first"""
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
    """the actor's and the critic's gradients are each clipped to this length"""

    p_missing: float = 0.0
    """the probability that an agent's record of a step (observation, neighbourhood, action, reward) is lost"""
    p_missing_per_agent: tuple[float, ...] = ()
    """one probability for each agent, in place of --p-missing"""
    burst_length: float | None = None
    """lose records in bursts of this mean length (default: independently)"""
    lose: Literal["record", "observation", "action", "reward"] = "record"
    """the part of a record that gets lost"""
    imputer: Literal["auto", "none", "gain", "random", "token", "mean", "interpolate", "residual"] = "auto"
    """what fills the holes; with none, advantages stop at each; auto is residual under the team reward, else none"""
    update_rule: Literal["masked", "all", "drop"] = "masked"
    """learn from steps where the agent's own data arrived, from all, or from those where everyone's did"""

    eval_every: int = 25_000
    """steps between rows of the log, each with an evaluation on a fifth of --eval-episodes"""
    eval_episodes: int = 500
    """fresh episodes per seed in the final evaluation"""

    def __post_init__(self) -> None:
        if self.imputer == "auto":  # an agent's own term survives masking, but one lost term spoils the team's sum
            lossy = self.p_missing > 0 or any(self.p_missing_per_agent)
            self.imputer = "residual" if lossy and self.reward == "team" and self.update_rule != "drop" else "none"


@dataclass
class PaperArgs(Args):
    """Train InforMARL with the paper's features, reward and hyperparameters."""

    recipe: Literal["tuned", "paper"] = "paper"
    features: Literal["tuned", "paper"] = "paper"
    reward: Literal["own", "team"] = "team"
    collision_weight: float = 5.0
    centring: float = 0.0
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


RECIPES = {"tuned": Args, "paper": PaperArgs}


def make_env(args: Args, batch: int) -> envs.Navigation:
    return envs.Navigation(batch, args.env_id, args.num_agents, args.num_obstacles, args.random_obstacles, args.arena_size)


def stages(args: Args, inputs: int, width: int) -> list[nn.Module]:
    """Two rounds of Linear and ReLU, each with a LayerNorm if asked for."""
    layers: list[nn.Module] = []
    for size in inputs, width:
        layers += [nn.Linear(size, width), nn.ReLU(inplace=True), nn.LayerNorm(width) if args.layer_norm else nn.Identity()]
    return layers


class Attention(nn.Module):
    """The slides' layer, computed at the agents alone: no other node receives anything."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.w1, self.w3 = nn.Linear(width, width), nn.Linear(width, heads * width)
        self.w2 = nn.Linear(heads * width, width, bias=False)  # the heads' W2, side by side
        self.w4, self.w5 = nn.Linear(width, heads * width, bias=False), nn.Linear(1, heads * width, bias=False)

    def forward(self, x_i: Annotated[Tensor, "M C"], x_j: Annotated[Tensor, "K M C"], e: Tensor, sensed: Tensor) -> Tensor:
        """M counts every agent at every step. The distances e and the mask `sensed` are (K, M, 1)."""
        H, (M, C) = self.heads, x_i.shape
        # q . (W4 x_j) = (W4' q) . x_j and sum alpha W2 x_j = W2 sum alpha x_j, so no matrix is applied once per edge.
        q = self.w3(x_i).view(M, H, C).transpose(0, 1) / math.sqrt(C)  # (H, M, C)
        pull, pull_of_e = q @ self.w4.weight.view(H, C, C), q @ self.w5.weight.view(H, C, 1)
        scores = (pull[:, None] * x_j).sum(3, keepdim=True) + pull_of_e[:, None] * e  # (H, K, M, 1)
        # -1e9 and not -inf: an agent that senses nothing would get a softmax of NaN, and ruin the shared weights.
        alpha = scores.masked_fill(~sensed, -1e9).softmax(1) * sensed
        gathered = (alpha * x_j).sum(1).transpose(0, 1).reshape(M, H * C)
        return self.w1(x_i) + self.w2(gathered) / H


class Graph(nn.Module):
    """Each agent's node after `num_layers` rounds of attention: (..., N, C)."""

    def __init__(self, args: Args, own_size: int, node_size: int) -> None:
        super().__init__()
        self.types = nn.Embedding(3, 2)
        self.embed_own = nn.Sequential(*stages(args, own_size, args.graph_width))
        self.first, *rest = stages(args, node_size - 3 + 2, args.graph_width)
        self.rest = nn.Sequential(*rest)
        self.layers = nn.ModuleList(Attention(args.graph_width, args.num_heads) for _ in range(args.num_layers))

    def forward(self, view: View) -> Tensor:
        # A neighbour's type is one-hot, so looking up its embedding folds into the first matrix.
        first = self.first.get_parameter("weight")
        weight = torch.cat([first[:, :-2], first[:, -2:] @ self.types.weight.T], 1)
        nodes, e, sensed, sender = (x.flatten(1, -2) for x in view[1:])  # (K, M, ...)
        seen = self.rest(F.linear(nodes.flatten(0, 1), weight, self.first.get_parameter("bias")))
        seen = seen.unflatten(0, nodes.shape[:2])  # (K, M, C)
        x = self.layers[0](self.embed_own(view.own.flatten(0, -2)), seen, e, sensed).relu_()
        for layer in self.layers[1:]:  # a neighbour that is an agent now adds its own node; a goal or obstacle has none
            N, from_agent = view.own.shape[-2], nodes[..., -3:-2]
            rows = torch.arange(len(x)) // N * N + sender[..., 0].clamp(max=N - 1)  # (K, M): the sender's row of x
            x = layer(x, seen.addcmul(x.index_select(0, rows.flatten()).view_as(seen), from_agent), e, sensed).relu_()
        return x.unflatten(0, view.own.shape[:-1])


class Network(nn.Module):
    """The actor, with five logits, or the critic, with one value. Each has a graph network of its own."""

    def __init__(self, args: Args, example: View, critic: bool, graph: Any = None) -> None:
        super().__init__()
        self.args, self.critic, graph = args, critic, Graph if args.information == "graph" else graph
        self.graph = graph and graph(args, example.own.shape[-1], example.nodes.shape[-1])
        size = self.inputs(example).shape[-1]
        self.trunk = nn.Sequential(
            nn.LayerNorm(size) if args.layer_norm else nn.Identity(), *stages(args, size, args.hidden_size)
        )
        self.gru = nn.GRU(args.hidden_size, args.hidden_size) if args.gru else None
        self.norm = nn.LayerNorm(args.hidden_size) if args.gru and args.layer_norm else nn.Identity()
        self.head = nn.Linear(args.hidden_size, 1 if critic else len(envs.MOVES))
        for layer in *self.trunk, self.head:
            if isinstance(layer, nn.Linear):  # small logits make the first policy uniform
                nn.init.orthogonal_(layer.weight, math.sqrt(2) if layer is not self.head else 1 if critic else 0.01)
                nn.init.zeros_(layer.bias)

    def inputs(self, view: View) -> Annotated[Tensor, "T E Nor1 size"]:
        team = self.critic and self.args.reward == "team"  # the team has one reward, so it needs only one value
        if self.graph is None:  # the controls
            flat = sensing.flat(view)
            if team:  # as in MAPPO, the critic reads every agent's input
                return flat.flatten(-2).unsqueeze(-2)
            return torch.cat([flat, flat.mean(-2, keepdim=True).expand_as(flat)], -1) if self.critic else flat
        node = self.graph(view)
        if not self.critic:
            return torch.cat([view.own, node], -1)
        pooled = node.mean(-2, keepdim=True)  # the same size for any number of agents
        return pooled if team else torch.cat([view.own, node, pooled.expand_as(node)], -1)

    def forward(self, view: View, memory: Tensor | None = None) -> tuple[Annotated[Tensor, "T E Nor1 outputs"], Tensor | None]:
        """Without `memory`, time starts at an episode's first step: no state crosses from one episode to the next."""
        inputs = self.inputs(view)
        x = self.trunk(inputs.flatten(0, 2))  # 2-D: on a view of more axes, an in-place ReLU costs two copies
        if self.gru is not None:
            out, memory = self.gru(x.unflatten(0, (len(inputs), -1)), memory)
            x = self.norm(out.flatten(0, 1))
        return self.head(x).unflatten(0, inputs.shape[:3]), memory


def act(actor: Any, view: View, memory: Tensor | None, explore: bool) -> tuple[Annotated[Tensor, "E N 1"], Tensor | None]:
    logits, memory = actor(View(*(x.unsqueeze(-4) for x in view)), memory)
    if explore:  # the Gumbel-max trick draws from softmax(logits)
        logits = logits - torch.rand_like(logits).clamp_(min=1e-20).log_().neg_().log_()
    return logits[0].argmax(-1, keepdim=True), memory


class Rollout(NamedTuple):
    view: View  # T + 1 steps: the last is what the agents sense after their last move
    actions: Annotated[Tensor, "T E N 1"]
    rewards: Annotated[Tensor, "T E N 1"]  # each agent's own term, as shaped for training


@torch.no_grad()
def rollout(env: envs.Navigation, actor: Network, start: envs.Scene) -> Rollout:
    args, scene, memory = actor.args, env.place(start.pos, start.landmarks, start.obstacles), None
    views, actions, rewards = [], [], []
    for _ in range(envs.EPISODE_LENGTH):
        view, moves = sensing.sense(scene, args)
        action, memory = act(actor, view, memory, explore=True)
        scene, reward = env.step(moves.gather(2, action)[..., 0].T)
        reward = reward - (args.collision_weight - 5) * env.touches
        if args.env_id == "formation":  # its places sway, so an agent on the rim of one soon slips off
            reward = reward + args.centring * (1 - env.to_go / envs.ON_GOAL).relu()
        views.append(view)
        actions.append(action)
        rewards.append(reward.T[..., None])
    views.append(sensing.sense(scene, args)[0])
    return Rollout(View(*(torch.stack(x, -4) for x in zip(*views, strict=True))), torch.stack(actions), torch.stack(rewards))


def gae(rewards: Tensor, values: Annotated[Tensor, "T+1 ..."], known: Tensor, gamma: float, lam: float) -> Tensor:
    """A_t = delta_t + gamma lambda A_{t+1}, where delta_t = r_t + gamma V_{t+1} - V_t. The sum stops at an unknown delta."""
    advantages = (rewards + gamma * values[1:] - values[:-1]) * known
    for t in reversed(range(len(rewards) - 1)):
        advantages[t].addcmul_(advantages[t + 1], known[t], value=gamma * lam)
    return advantages


class Batch(NamedTuple):
    """What PPO needs beside the view, each (T, E, N or 1, 1). A weight is 1 where a step may be learnt from, else 0."""

    actions: Tensor
    log_probs: Tensor
    advantages: Tensor
    values: Tensor  # this and `returns` are on the critic's standardised scale
    returns: Tensor
    actor_weight: Tensor
    critic_weight: Tensor


def average(x: Tensor, weight: Tensor) -> Tensor:
    return (x * weight).sum() / weight.sum().clamp(min=1)


def log_policy(actor: Network, view: View) -> Annotated[Tensor, "5 T E N 1"]:
    return actor(view)[0].movedim(-1, 0).log_softmax(0).unsqueeze(-1)  # a softmax over a short last axis is slow


def actor_loss(actor: Network, view: View, batch: Batch) -> tuple[Tensor, Tensor]:
    """PPO's clipped objective, -min(rho A, clip(rho) A), less the entropy bonus. Also returns the entropy."""
    log_probs, clip = log_policy(actor, view), actor.args.clip_coef
    ratio = (log_probs.gather(0, batch.actions[None])[0] - batch.log_probs).exp()
    gain = torch.min(ratio * batch.advantages, ratio.clamp(1 - clip, 1 + clip) * batch.advantages)
    entropy = average(-(log_probs.exp() * log_probs).sum(0), batch.actor_weight)
    return -average(gain, batch.actor_weight) - actor.args.ent_coef * entropy, entropy


def critic_loss(critic: Network, view: View, batch: Batch) -> Tensor:
    """Huber's loss with delta = 10; with --clip-vloss, the larger of it and that of a value held near the old one."""
    values, clip = critic(view)[0], critic.args.clip_coef
    loss = F.huber_loss(values, batch.returns, reduction="none", delta=10)
    if critic.args.clip_vloss:
        held = values.clamp(batch.values - clip, batch.values + clip)
        loss = loss.maximum(F.huber_loss(held, batch.returns, reduction="none", delta=10))
    return average(loss, batch.critic_weight)


class Learner(nn.Module):
    """One seed: its actor and critic, their optimiser, the scale of its returns and, on a lossy link, its imputer."""

    logged: tuple[str, ...] = "losses/policy_loss", "losses/value_loss", "losses/entropy", "charts/usable_share"

    def __init__(self, args: Args, network: Any = Network) -> None:
        super().__init__()
        self.args, self.link = args, envs.Link.from_flags(args, args.num_agents)
        example = sensing.sense(make_env(args, 1).reset(), args)[0]
        self.actor, self.critic = network(args, example, critic=False), network(args, example, critic=True)
        self.moments = stacked.Moments(1, 1)
        rate = torch.tensor(args.learning_rate)  # a tensor, so that a CUDA graph sees it change
        self.adam = torch.optim.Adam(self.parameters(), rate, eps=1e-5, fused=True, capturable=example.own.is_cuda)
        self.imputer: Any = None
        if self.link.lossy and args.imputer != "none" and args.update_rule != "drop":
            import imputers

            self.imputer = imputers.make(args.imputer, 1, torch.zeros(example.own.shape[-1] + 6, dtype=torch.long), 1, 1)
        self.stats = nn.Buffer(torch.zeros(5))  # the latest of each `logged` number, and the imputation error

    def receive(self, sent: Rollout, train_imputer: bool = True) -> tuple[Rollout, Tensor, Tensor]:
        """The wall: lose records, then fill the holes. Returns the rollout as the learner has it, the steps whose
        delta_t it can compute, and those that the actor may learn from, each (T, E, N, 1)."""
        everything = torch.ones_like(sent.rewards, dtype=torch.bool)
        if not self.link.lossy:
            return sent, everything, everything
        link, rule, (T, E, N, _) = self.link, self.args.update_rule, sent.rewards.shape
        acted = (torch.arange(T + 1) < T)[:, None].expand(E, -1, N)
        arrived = link.arrivals(acted).transpose(0, 1)[..., None]  # (T + 1, E, N, 1)
        seen, did, earned = (arrived | (not link.loses(part)) for part in ("observation", "action", "reward"))
        # One table for each agent and episode, a row for each step: the observation, the one-hot action, the reward.
        one_hot = (sent.actions == torch.arange(5)).float()
        fields = [sent.view.own, *(F.pad(x, (0,) * 7 + (1,)) for x in (one_hot, sent.rewards))]
        truth = torch.cat(fields, 3)
        holes = torch.cat([~here.expand_as(x) for here, x in zip((seen, did, earned), fields, strict=True)], 3)
        exists = torch.ones_like(holes)
        exists[T, ..., -6:] = False
        table = truth.masked_fill(holes & exists, torch.nan)
        if self.imputer is None:
            table = table.nan_to_num()
        else:
            x, cells = (part.flatten(1, 2).transpose(0, 1)[None] for part in (table, exists))  # (1, E * N, T + 1, columns)
            if train_imputer:
                with torch.enable_grad():
                    self.imputer.learn(x, cells)
            table = self.imputer.fill(x, cells)[0].transpose(0, 1).unflatten(1, (E, N))
            self.stats[4] = average((table - truth).square(), holes & exists).sqrt()
        # A lost neighbourhood is empty. What a neighbour's record says of this agent did arrive, and is kept there.
        edges = [x * seen for x in sent.view[1:]]  # (K, T + 1, E, N, ...)
        if self.args.gru:  # a memory meets no blanks when it acts, so it is given the last neighbourhood that arrived
            latest = (torch.arange(T + 1)[:, None, None, None] * seen).cummax(0).values
            edges = [x.gather(1, latest.expand_as(x)) for x in edges]
        view = View(table[..., :-6], *edges)
        received = Rollout(view, table[:T, ..., -6:-1].argmax(3, keepdim=True), table[:T, ..., -1:])
        if self.imputer is not None:
            return received, everything, everything if rule == "all" else arrived[:T]
        known = link.usable(arrived[..., 0].transpose(0, 1), acted, rule).transpose(0, 1)[:T, ..., None]  # IA-MARL's Eq. 15
        if self.args.reward == "team":  # the sum needs every agent's term
            known = known & earned[:T].all(2, keepdim=True)
        return received, known, known

    @torch.no_grad()
    def prepare(self, sent: Rollout) -> tuple[View, Batch]:
        """Values and old log-probabilities are computed here, from what arrived: the agents' own would leak what did not."""
        args, ((view, actions, rewards), known, usable) = self.args, self.receive(sent)
        critic_weight = usable
        if args.reward == "team":
            rewards, known, critic_weight = rewards.sum(2, True), known.any(2, True), usable.any(2, True)
        mean, deviation = self.moments()
        values = mean + deviation * self.critic(view)[0]  # (T + 1, E, N or 1, 1), in units of reward
        if args.time_limit_ends:
            values[-1] = 0
        advantages = gae(rewards, values, known.float(), args.gamma, args.gae_lambda)
        returns = advantages + values[:-1]
        self.moments.learn(returns.where(critic_weight, torch.nan).reshape(1, -1, 1), decay=0.99)
        mean, deviation = self.moments()
        advantages = advantages - average(advantages, usable)
        advantages = advantages / (average(advantages.square(), usable).sqrt() + 1e-5)
        view = View(*(x[..., :-1, :, :, :] for x in view))
        log_probs = log_policy(self.actor, view).gather(0, actions[None])[0]
        self.stats[3] = usable.float().mean()
        if self.link.lossy and args.gru:
            # A memory rebuilt across holes is not the one that acted, and may all but rule out the action that was
            # taken. PPO would push its logit down without end, until the policy collapsed. Such steps are left out.
            usable, log_probs = usable & (log_probs > UNLIKELY), log_probs.clamp(min=UNLIKELY)
        scaled = ((x - mean) / deviation for x in (values[:-1], returns))
        return view, Batch(actions, log_probs, advantages, next(scaled), next(scaled), usable.float(), critic_weight.float())

    def learn(self, sent: Rollout) -> None:
        args, (view, batch) = self.args, self.prepare(sent)
        for _ in range(args.update_epochs):
            for episodes in torch.rand(args.num_envs).argsort().tensor_split(args.num_minibatches):
                mb_view, mb = View(*(x.index_select(-3, episodes) for x in view)), Batch(*(x[:, episodes] for x in batch))
                (policy_loss, entropy), value_loss = actor_loss(self.actor, mb_view, mb), critic_loss(self.critic, mb_view, mb)
                self.descend(policy_loss + value_loss)  # the two share no weight, so each gets only its own gradient
        self.stats[:3] = torch.stack([policy_loss, value_loss, entropy]).detach()

    def descend(self, loss: Tensor) -> None:
        loss.backward()
        for net in self.actor, self.critic:
            nn.utils.clip_grad_norm_(list(net.parameters()), self.args.max_grad_norm, foreach=True)
        self.adam.step()
        self.adam.zero_grad()


@torch.no_grad()
def evaluate(actor: Any, args: Args, episodes: int, seed: int, watch: Any = lambda env: None) -> dict[str, Tensor]:
    """The official metrics under the likeliest action, on fresh episodes of the world and senses that `args` describes.

    `actor` is a Network, or a script: a function from the environment to the actions. `watch` sees each step, to draw it.
    """
    parts, at_once = [], max(1, 4096 // args.num_agents)  # memory stays flat however many episodes are asked for
    with runlog.seeded(seed):
        for done in range(0, episodes, at_once):
            env, memory = make_env(args, min(at_once, episodes - done)), None
            env.reset()
            for _ in range(envs.EPISODE_LENGTH):
                if not isinstance(actor, nn.Module):
                    env.step(actor(env))
                else:
                    view, moves = sensing.sense(env.scene, args)
                    action, memory = act(actor, view, memory, explore=False)
                    env.step(moves.gather(2, action)[..., 0].T)
                watch(env)
            parts.append(env.metrics())
    return {name: torch.cat([part[name] for part in parts]).mean() for name in parts[0]}


def stream(args: Args, k: int, purpose: str, iteration: int = 0) -> int:
    """Seed k of a run draws the same numbers as a run of its own with --seed raised by k, and so does a resumed run."""
    return hash((args.seed + k, ("start", "train", "log", "score").index(purpose), iteration)) % 2**32


def load_actors(saved: dict[str, Any], schema: Any = None, network: Any = Network) -> list[Network]:
    """Every seed's actor, from an opened checkpoint."""
    schema, actors = schema or RECIPES[saved["args"]["recipe"]], []
    args = schema(**{name: value for name, value in saved["args"].items() if hasattr(schema, name)})  # a variant may have more
    with runlog.seeded(0):
        example = sensing.sense(make_env(args, 1).reset(), args)[0]
        for tensors in saved["state"]["learners"]:
            actors.append(network(args, example, critic=False))
            actors[-1].load_state_dict({name: tensors["actor." + name] for name in actors[-1].state_dict()})
    return actors


def check(args: Args) -> None:
    if args.recipe != type(args).recipe:
        raise runlog.UserError(f"For the {args.recipe} recipe's defaults, use {RECIPES[args.recipe].__name__}(...).")
    counts = "num_seeds num_agents num_layers num_heads graph_width hidden_size total_timesteps num_envs update_epochs"
    counts += " num_minibatches eval_every eval_episodes radius learning_rate clip_coef max_grad_norm"
    runlog.require(args, counts, "above 0", lambda x: x > 0)
    runlog.require(args, "seed num_obstacles collision_weight centring ent_coef", "0 or more", lambda x: x >= 0)
    runlog.require(args, "gamma gae_lambda", "between 0 and 1", lambda x: 0 <= x <= 1)
    runlog.require(args, "max_neighbours neighbourhood_size", "from 1 to 31", lambda x: 0 < x < envs.CANDIDATES)
    applies = dict.fromkeys(("max_neighbours", "num_layers", "num_heads", "graph_width"), args.information == "graph")
    applies |= {"radius": args.information in ("graph", "neighbourhood")}
    applies |= {"imputer": args.update_rule != "drop" or args.imputer == "none"}
    applies |= {"neighbourhood_size": args.information == "neighbourhood", "centring": args.env_id == "formation"}
    if idle := [name for name, used in applies.items() if not used and runlog.given(args, name)]:
        raise runlog.UserError(f"{runlog.flag(idle[0])} has no effect beside the other flags of this run. Leave it out.")
    runlog.require(args, "num_minibatches", f"at most --num-envs, {args.num_envs}", lambda x: x <= args.num_envs)
    per_rollout = args.num_envs * envs.EPISODE_LENGTH
    runlog.require(
        args, "total_timesteps", f"at least {per_rollout}, the steps of a single update", lambda x: x >= per_rollout
    )
    entities = 2 * args.num_agents + args.num_obstacles
    if args.information == "global" and entities > 2 * envs.CANDIDATES:
        raise runlog.UserError(
            f"--information global reads at most {2 * envs.CANDIDATES} entities, not {entities}. Use graph."
        )
    if args.imputer == "none" and args.update_rule == "all":
        raise runlog.UserError("--update-rule all learns from lost steps too, so it needs an --imputer to fill them.")
    if args.cuda_graphs and (args.env_id != "target" or entities > 2 * envs.CANDIDATES):
        raise runlog.UserError("--cuda-graphs needs Target with at most 64 entities: matching and crowds use the CPU.")
    edges = min(entities, args.max_neighbours if args.information != "global" else entities)
    activations = edges * (4 + args.num_heads) * args.graph_width + 6 * args.hidden_size
    kept_for_gradients = 2 * (1 + args.num_layers) * activations / args.num_minibatches
    per_agent_step = 60 * edges + max(activations, kept_for_gradients)
    weights = 8 * (args.hidden_size**2 * 8 + args.graph_width**2 * (3 + 4 * args.num_heads * args.num_layers)) + 1e5
    floats = per_rollout * args.num_agents * per_agent_step + args.num_seeds * weights
    runlog.require_memory(4 * floats, "Lower --num-envs, --num-agents or --num-seeds.")


def train(args: Args, make_learner: Any = Learner, name: str = "informarl") -> dict[str, Any]:
    check(args)
    learners, seeds = [], range(args.num_seeds)
    with runlog.checking_input():
        env = make_env(args, args.num_envs)
        for k in seeds:
            torch.manual_seed(stream(args, k, "start"))
            learners.append(make_learner(args))
        start = env.reset()  # layouts are copied into these tensors, where a CUDA graph finds them
    per_rollout, iteration = args.num_envs * envs.EPISODE_LENGTH, 0
    iterations = math.ceil(args.total_timesteps / per_rollout)
    now: dict[str, Rollout] = {}
    training_return = torch.zeros(args.num_seeds)

    def sample(k: int) -> None:
        now["rollout"] = rollout(env, learners[k].actor, start)
        training_return[k] = env.returns.mean()

    graphs = args.cuda_graphs and torch.get_default_device().type == "cuda"
    samplers = [stacked.capture(partial(sample, k), graphs) for k in seeds]
    updaters = [stacked.capture(partial(lambda k: learners[k].learn(now["rollout"]), k), graphs) for k in seeds]

    def scores(episodes: int, purpose: str, script: Any = None) -> dict[str, Tensor]:
        rows = [evaluate(script or learners[k].actor, args, episodes, stream(args, k, purpose)) for k in seeds]
        return {name: torch.stack([row[name] for row in rows]) for name in rows[0]}

    def state() -> dict[str, Any]:
        moments = [learner.adam.state_dict()["state"] for learner in learners]
        return {"learners": [learner.state_dict() for learner in learners], "adam": moments, "iteration": iteration}

    with runlog.Run(name, args, state) as run:
        if run.restored is not None:
            for learner, tensors, moments in zip(learners, run.restored["learners"], run.restored["adam"], strict=True):
                learner.load_state_dict(tensors)
                learner.adam.load_state_dict(learner.adam.state_dict() | {"state": moments})
            iteration, run.restored = run.restored["iteration"], None
        while iteration < iterations:
            learning_rate = args.learning_rate * (1 - args.anneal_lr * iteration / iterations)
            for k in seeds:  # one after another: each has enough samples to fill a core
                torch.manual_seed(stream(args, k, "train", iteration))
                with run.timed("sampling"):
                    for fixed, fresh in zip(start, env.reset(), strict=True):
                        fixed.copy_(fresh)
                    samplers[k]()
                with run.timed("learning"):
                    learners[k].adam.param_groups[0]["lr"].fill_(learning_rate)
                    updaters[k]()
            iteration += 1
            step, stats = iteration * per_rollout, torch.stack([learner.stats for learner in learners], 1)
            if step // args.eval_every > (step - per_rollout) // args.eval_every or iteration == iterations:
                with run.timed("evaluating"):
                    row = {"charts/episodic_return": training_return} | dict(zip(learners[0].logged, stats, strict=False))
                    speed = step * len(seeds) / (run.seconds["sampling"] + run.seconds["learning"])
                    row["charts/SPS"] = torch.full_like(training_return, speed)
                    row["charts/learning_rate"] = torch.full_like(training_return, learning_rate)
                    if learners[0].imputer is not None:
                        row["charts/imputation_rmse"] = stats[4]
                    run.log(step, row | {f"eval/{k}": x for k, x in scores(math.ceil(args.eval_episodes / 5), "log").items()})
            run.tick(step, stats.isfinite().all(0))

        run.save()
        if any(learner.moments.sums[0] == 0 for learner in learners):
            raise runlog.UserError(
                "Not a single step was usable, so nothing was learnt. Lose fewer records, or use an --imputer."
            )
        final = scores(args.eval_episodes, "score")
        yardsticks: dict[str, Tensor] = {}
        scripts: dict[str, Any] = {"told": envs.Navigation.script}
        if args.features == "tuned" and args.env_id != "target":  # how far the claim goes with no network at all
            scripts["claiming"] = lambda world: world.script(sensing.claim(world.scene, args, args.num_agents)[0])
        for kind, script in scripts.items():
            yardsticks |= {f"{kind}_script_{key}": x for key, x in scores(args.eval_episodes, "score", script).items()}
        if learners[0].imputer is not None:
            for k, learner in enumerate(learners):  # on episodes that the imputer never learns from
                torch.manual_seed(stream(args, k, "score"))
                learner.receive(rollout(env, learner.actor, env.reset()), train_imputer=False)
            final["imputation_rmse"] = torch.stack([learner.stats[4] for learner in learners])
        return run.finish(iteration * per_rollout * len(seeds), final, yardsticks)


def main() -> None:
    runlog.cli(train, PaperArgs if runlog.peek("recipe") == "paper" else Args)


if __name__ == "__main__":
    main()
