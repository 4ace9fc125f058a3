"""The off-policy baselines of InforMARL (docs/baselines.md). They replay whole episodes, so memory starts at zero.

    rvdn      Q_tot = sum_i Q_i (Sunehag et al., 2018)                                     Mixer, mixed_loss
    rqmix     Q_tot = a monotonic function of the Q_i, given the state (Rashid et al., 2018)
    rmaddpg   an actor that climbs a critic of everyone's actions (Lowe et al., 2017)      Critic, actor_critic_losses
    rmatd3    the same with two critics, smoothed targets and a delayed actor (Ackermann et al., 2019)
    dgn_atoc  Q-learning on attention between agents, behind a gate (Jiang et al., 2018)   DGN, gated_losses

Shapes: T steps, E episodes, N agents, F inputs, C channels. All agents share their weights.
"""

import copy
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import baselines_shared as shared
import envs
import imputers
import informarl
import runlog
import sensing
from sensing import View

A = len(envs.MOVES)


@dataclass
class Args(informarl.Args):
    """Train an off-policy baseline on InforMARL's tasks, with its features, reward terms and evaluation."""

    algo: Literal["rvdn", "rqmix", "rmaddpg", "rmatd3", "dgn_atoc"] = "rvdn"
    """the method; --algo NAME --help shows its flags and defaults"""
    buffer_size: int = 2000
    """episodes that the replay buffer holds"""
    batch_size: int = 16
    """episodes in each update"""
    update_every: float = 100
    """environment steps between updates"""
    tau: float = 0.1
    """how far a target network moves towards its network on each update"""
    exploration_steps: int = 50_000
    """steps over which the chance of a random action falls from 1 to 0.05"""
    logit_penalty: float = 0.01
    """weight of the actor's squared logits, which keeps its softmax from saturating"""


RECURRENT = {"information": "global", "gru": True, "layer_norm": True}
TEAM = RECURRENT | {"reward": "team", "imputer": "interpolate"}  # to split one reward among agents is what these two are for
METHODS: dict[str, tuple[dict[str, Any], str]] = {  # each one's defaults, and the flags that it has no use for
    "rvdn": (TEAM, "reward logit_penalty"),
    "rqmix": (TEAM, "reward logit_penalty"),
    "rmaddpg": (RECURRENT, f"gru {shared.LOSS_FLAGS}"),
    # TD3 draws its target actions, so a softer actor flattens Q, which softens it further: at 0.01 long runs collapse.
    "rmatd3": (RECURRENT | {"logit_penalty": 0.001}, f"gru {shared.LOSS_FLAGS}"),
    "dgn_atoc": (
        {"batch_size": 8, "learning_rate": 1e-3},
        f"gru layer_norm logit_penalty {shared.LOSS_FLAGS}",
    ),
}


def flags(algo: str, recipe: str = "tuned") -> Any:
    """The class of a method's settings: `train(flags("rqmix")(num_agents=7))`."""
    defaults, unused = METHODS[algo]
    unused += f" {shared.PPO_FLAGS} ent_coef"
    return shared.schema(Args, recipe, {"algo": algo, "num_minibatches": 1} | defaults, unused)


class Batch(NamedTuple):
    view: View  # T + 1 steps, with each agent's whole input in `own`
    actions: Annotated[Tensor, "T E N 1"]
    rewards: Annotated[Tensor, "T E N 1"]
    usable: Annotated[Tensor, "T E N 1"]  # the steps that each agent may learn from


class Policy(nn.Module):
    """Turns Q-values, or an actor's logits, into the epsilon-greedy log-probabilities that informarl.act draws from."""

    def __init__(self, args: Args, example: View) -> None:
        super().__init__()
        self.args, self.epsilon = args, nn.Buffer(torch.tensor(1.0))
        self.net: Any = DGN(args, example) if args.algo == "dgn_atoc" else informarl.Network(args, example, critic=False)

    def forward(self, view: View, memory: Tensor | None = None) -> tuple[Annotated[Tensor, "T E N 5"], Tensor | None]:
        out, memory = self.net(view, memory)
        choice = out.softmax(-1) if self.args.algo in ("rmaddpg", "rmatd3") else one_hot(out.argmax(-1, keepdim=True))
        return (self.epsilon / A + (1 - self.epsilon) * choice).log(), memory


def one_hot(actions: Annotated[Tensor, "... 1"]) -> Annotated[Tensor, "... 5"]:
    return (actions == torch.arange(A)).float()


def td_target(args: Args, rewards: Annotated[Tensor, "T E N 1"], values: Annotated[Tensor, "T+1 E Nor1 1"]) -> Tensor:
    """y_t = r_t + gamma V_{t+1}. The time limit is no terminal state, unless --time-limit-ends says so."""
    y = (rewards.sum(2, keepdim=True) if args.reward == "team" else rewards) + args.gamma * values[1:]
    if args.time_limit_ends:
        y[-1] -= args.gamma * values[-1]
    return y


class Mixer(nn.Module):
    """VDN's sum, or QMIX's |w2(s)| . ELU(|W1(s)|' q + b1(s)) + b2(s), where the state s is all agents' inputs.

    No weight on a Q_i is negative, so the best joint action is each agent's own best, and agents can act alone.
    """

    def __init__(self, args: Args, example: View, width: int = 32) -> None:
        super().__init__()
        N, state, C = args.num_agents, sensing.flat(example)[0].numel(), args.hidden_size
        self.sizes = [width, C, C, C] * (args.algo == "rqmix")
        if self.sizes:
            self.first = nn.Linear(state, sum(self.sizes))  # b1, and the first layers of the other three
            self.w1, self.w2, self.b2 = nn.Linear(C, N * width), nn.Linear(C, width), nn.Linear(C, 1)

    def forward(self, q: Annotated[Tensor, "T E N 1"], inputs: Annotated[Tensor, "T E N F"]) -> Annotated[Tensor, "T E 1 1"]:
        if not self.sizes:
            return q.sum(2, keepdim=True)
        b1, *hidden = self.first(inputs.flatten(2)).split(self.sizes, 2)
        w1, w2, b2 = (layer(x.relu()) for layer, x in zip((self.w1, self.w2, self.b2), hidden, strict=True))
        mixed = F.elu((w1.abs().unflatten(2, (q.shape[2], -1)) * q).sum(2) + b1)
        return ((w2.abs() * mixed).sum(2, keepdim=True) + b2)[..., None]


def mixed_loss(learner: Any, batch: Batch) -> Tensor:
    """(Q_tot - y)^2 with double Q-learning: the network picks each next action, and the target network values it."""
    q, inputs = learner.actor.net(batch.view)[0], batch.view.own
    with torch.no_grad():
        best = learner.target_net(batch.view)[0].gather(3, q.max(3, keepdim=True).indices)
        y = td_target(learner.args, batch.rewards, learner.target_critic(best, inputs))
    taken = q[:-1].gather(3, batch.actions)
    taken = taken.where(batch.usable, taken.detach())  # the Q_i of a lost record counts in Q_tot, but is not trained
    return informarl.average((learner.critic(taken, inputs[:-1]) - y).square(), batch.usable.any(2, keepdim=True))


def from_each(x: Annotated[Tensor, "T E N F"]) -> Annotated[Tensor, "T E N N*F"]:
    """Everyone's x as each agent lists it, its own first. One critic can then serve them all."""
    return torch.cat([x.roll(-k, 2) for k in range(x.shape[2])], 3)


class Critic(nn.Module):
    """Q_i(s, a_1 ... a_N) with a memory. Agent i's input covers the world; the others' local observations complete s."""

    def __init__(self, args: Args, example: View) -> None:
        super().__init__()
        N, C, self.local = args.num_agents, args.hidden_size, example.own.shape[-1]
        self.state = nn.Linear(sensing.flat(example).shape[-1] + (N - 1) * self.local, C)
        self.action, self.trunk = nn.Linear(N * A, C, bias=False), nn.Sequential(*informarl.stages(args, C, C)[1:])
        self.gru, self.head = nn.GRU(C, C), nn.Linear(C, 2 if args.algo == "rmatd3" else 1)

    def forward(self, inputs: Annotated[Tensor, "T E N F"], joint: Annotated[Tensor, "T E N N*5"]) -> tuple[Tensor, Any]:
        """The Q of the stored actions, (T, E, N, heads), and a function that gives the Q of other joint actions.

        Those are tried one step at a time: the memory always advances on what really happened.
        """
        state = self.state(torch.cat([inputs, from_each(inputs[..., : self.local])[..., self.local :]], 3).flatten(0, 2))
        memory = self.gru(self.trunk(state + self.action(joint.flatten(0, 2))).unflatten(0, (len(inputs), -1)))[0]

        def had_they_played(other: Annotated[Tensor, "T E N N*5"]) -> Tensor:
            before = F.pad(memory.detach()[:-1], (0, 0, 0, 0, 1, 0)).flatten(0, 1)
            after = self.gru(self.trunk(state.detach() + self.action(other.flatten(0, 2)))[None], before[None])[0]
            return self.head(after).view(*inputs.shape[:3], -1)

        return self.head(memory).view(*inputs.shape[:3], -1), had_they_played


def actor_critic_losses(learner: Any, batch: Batch, with_actor: bool) -> tuple[Tensor, Tensor | None]:
    """The critic's (Q - y)^2, and the actor's -Q with its own action drawn anew and the others' as they were stored."""
    args, joint = learner.args, from_each(F.pad(one_hot(batch.actions), (0,) * 7 + (1,)))  # no action follows the last step
    with torch.no_grad():
        logits = learner.target_net(batch.view)[0]
        if args.algo == "rmatd3":  # target smoothing, for discrete actions: draw them
            logits = F.gumbel_softmax(logits)
        values = learner.target_critic(batch.view.own, joint)[1](from_each(one_hot(logits.max(3, keepdim=True).indices)))
        y = td_target(args, batch.rewards, values.amin(3, keepdim=True))  # the smaller head overestimates less
    q, had_they_played = learner.critic(batch.view.own[:-1], joint[:-1])
    critic_loss = (q - y).square().mean()
    if not with_actor:
        return critic_loss, None
    logits = learner.actor.net(batch.view)[0][:-1]
    own = F.gumbel_softmax(logits, hard=True)  # a one-hot, with the softmax's gradient
    gain = had_they_played(torch.cat([own, joint[:-1, ..., A:]], 3))[..., 0].mean()
    return critic_loss, args.logit_penalty * logits.square().mean() - gain


class DGN(nn.Module):
    """An encoder, two rounds of attention over itself and the agents that it senses, and Q-values from all three."""

    def __init__(self, args: Args, example: View) -> None:
        super().__init__()
        size, C = shared.width(args, example), args.hidden_size
        self.encode, self.head = nn.Linear(size, C), nn.Linear(3 * C, A)
        self.layers = nn.ModuleList(informarl.Attention(C, 1) for _ in range(2))
        self.gate = nn.Sequential(*informarl.stages(args, size, C), nn.Linear(C, 1))  # ATOC's: the logit of listening

    def inputs(self, view: View) -> Tensor:
        return shared.padded(view, self.encode.in_features)

    def q(self, view: View, listening: Annotated[Tensor, "T E N 1"]) -> Annotated[Tensor, "T E N 5"]:
        heard = shared.links(view) & listening | torch.eye(view.own.shape[2], dtype=torch.bool)
        states = [self.encode(self.inputs(view)).relu()]
        for layer in self.layers:
            states.append(shared.listen(layer, states[-1], heard))
        return self.head(torch.cat(states, 3))

    def forward(self, view: View, memory: None = None) -> tuple[Annotated[Tensor, "T E N 5"], None]:
        return self.q(view, self.gate(self.inputs(view)) > 0), None


def gated_losses(learner: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each agent's (Q - y)^2, and the gate's cross-entropy: it learns to open where listening raises max Q the most."""
    net, view = learner.actor.net, batch.view
    coin = torch.rand_like(view.own[..., :1]) < 0.5  # Q is trained with gates open and shut, or the two could not be compared
    q = net.q(view, coin)
    with torch.no_grad():
        y = td_target(learner.args, batch.rewards, learner.target_net(view)[0].amax(3, keepdim=True))
        worth = (q.amax(3, keepdim=True) - net.q(view, ~coin).amax(3, keepdim=True)) * (2 * coin - 1)
        label = ((worth - worth.mean()) / (worth.std() + 1e-8) + 0.5).clamp(0, 1)
    q_loss = (q[:-1].gather(3, batch.actions) - y).square().mean()
    return q_loss, F.binary_cross_entropy_with_logits(net.gate(net.inputs(view)), label)


def network(args: Args, example: View, critic: bool) -> nn.Module:
    if not critic:
        return Policy(args, example)
    return nn.Identity() if args.algo == "dgn_atoc" else (Mixer if args.algo in ("rvdn", "rqmix") else Critic)(args, example)


class Learner(informarl.Learner):
    """Adds target networks, and a ring of episodes as they arrived. Its `moments` are those of the rewards."""

    args: Args
    logged = "losses/policy_loss", "losses/value_loss", "charts/epsilon", "charts/usable_share"

    def __init__(self, args: Args) -> None:
        super().__init__(args, network)
        self.target_net, self.target_critic = (copy.deepcopy(x).requires_grad_(False) for x in (self.actor.net, self.critic))
        example = sensing.sense(informarl.make_env(args, 1).reset(), args)[0]
        shape, K, inputs = (envs.EPISODE_LENGTH, args.buffer_size, args.num_agents), len(example.nodes), sensing.flat(example)
        needed = args.num_seeds * args.buffer_size * (shape[0] + 1) * (4 * inputs.numel() + 9 * K * args.num_agents)
        needed += args.batch_size * (shape[0] + 1) * args.num_agents * (16 * inputs.shape[-1] + 400 * args.hidden_size)
        runlog.require_memory(needed, "Lower --buffer-size, --batch-size, --num-agents or --num-seeds.")
        if self.imputer is not None:  # it fills an agent's whole input here, and not only the local observation
            self.imputer = imputers.make(args.imputer, 1, torch.zeros(inputs.shape[-1] + A + 1, dtype=torch.long))
        self.inputs = nn.Buffer(torch.zeros(shape[0] + 1, *shape[1:], inputs.shape[-1]))
        self.sender = nn.Buffer(torch.zeros(K * (args.algo == "dgn_atoc"), shape[0] + 1, *shape[1:], 1, dtype=torch.long))
        self.sensed = nn.Buffer(torch.zeros_like(self.sender, dtype=torch.bool))
        self.actions, self.rewards, self.usable = (
            nn.Buffer(torch.zeros(*shape, 1, dtype=dtype)) for dtype in (torch.long, torch.float, torch.bool)
        )
        self.episodes, self.updates = nn.Buffer(torch.tensor(0)), nn.Buffer(torch.tensor(0))

    def ring(self) -> tuple[Tensor, ...]:
        return self.inputs, self.sensed, self.sender, self.actions, self.rewards, self.usable

    def receive(self, sent: informarl.Rollout, train_imputer: bool = True) -> tuple[informarl.Rollout, Tensor, Tensor]:
        view = sent.view._replace(own=sensing.flat(sent.view), nodes=sent.view.nodes[:0])
        received, known, usable = super().receive(sent._replace(view=view), train_imputer)
        if self.link.lossy and self.imputer is None:  # a GRU meets no blank inputs when it acts, so hold the last that came
            for before, now in pairwise(received.view.own):
                now.copy_(now.where(now.any(2, keepdim=True), before))
        return received, known, usable

    @torch.no_grad()
    def store(self, sent: informarl.Rollout) -> None:
        (view, actions, rewards), _, usable = self.receive(sent)
        edges = (x[: len(self.sender)] for x in (view.sensed, view.sender))
        slots = (self.episodes + torch.arange(self.args.num_envs)) % self.args.buffer_size
        for ring, new in zip(self.ring(), (view.own, *edges, actions, rewards, usable), strict=True):
            ring.index_copy_(-3, slots, new)
        self.episodes.add_(len(slots))
        self.moments.learn(rewards.where(usable, torch.nan).reshape(1, -1, 1))
        self.stats[3] = usable.float().mean()

    def sample(self) -> Batch:
        slots = torch.randint(min(int(self.episodes), self.args.buffer_size), (self.args.batch_size,))
        inputs, sensed, sender, actions, rewards, usable = (x.index_select(-3, slots) for x in self.ring())
        (mean, deviation), nothing = self.moments(), inputs[None][:0]
        return Batch(View(inputs, nothing, nothing, sensed, sender), actions, (rewards - mean) / deviation, usable)

    def update(self, batch: Batch) -> None:
        algo, policy_loss = self.args.algo, None
        if algo in ("rvdn", "rqmix"):
            value_loss = mixed_loss(self, batch)
        elif algo == "dgn_atoc":
            value_loss, policy_loss = gated_losses(self, batch)
        else:
            value_loss, policy_loss = actor_critic_losses(self, batch, algo == "rmaddpg" or bool(self.updates % 2))
        if policy_loss is not None:  # the actor's loss runs through the critic, but must not move it
            policy_loss.backward(inputs=list(self.actor.parameters()))
            self.stats[0] = policy_loss.detach()
        self.descend(value_loss)
        self.stats[1] = value_loss.detach()
        self.updates.add_(1)
        for net, target in (self.actor.net, self.target_net), (self.critic, self.target_critic):
            for weight, slow in zip(net.parameters(), target.parameters(), strict=True):
                slow.lerp_(weight.detach(), self.args.tau)

    def learn(self, sent: informarl.Rollout) -> None:
        self.store(sent)
        steps = int(self.episodes) * envs.EPISODE_LENGTH
        self.stats[2] = self.actor.epsilon.fill_(max(0.05, 1 - 0.95 * steps / self.args.exploration_steps))
        while self.updates < steps // self.args.update_every:
            self.update(self.sample())


def train(args: Args) -> dict[str, Any]:
    shared.check(args)
    runlog.require(args, "batch_size update_every exploration_steps", "above 0", lambda x: x > 0)
    runlog.require(args, "update_every", "at most --total-timesteps", lambda x: x <= args.total_timesteps)
    runlog.require(args, "buffer_size", f"at least --num-envs, {args.num_envs}", lambda x: x >= args.num_envs)
    runlog.require(args, "tau logit_penalty", "between 0 and 1", lambda x: 0 <= x <= 1)
    if args.imputer == "none" and args.algo in ("rvdn", "rqmix"):
        raise runlog.UserError(
            "Q_tot needs every agent's record. Leave out --imputer none; --update-rule drop needs no imputer."
        )
    return informarl.train(args, Learner, "baselines_offpolicy")


if __name__ == "__main__":
    shared.cli(train, flags, list(METHODS))
