"""The off-policy baselines of InforMARL (docs/baselines.md). They replay whole episodes, so memory starts at zero.

    rvdn      Q_tot = sum_i Q_i (Sunehag et al., 2018)                                          VDN, mixed_loss
    rqmix     Q_tot = a monotonic function of the Q_i, given the state (Rashid et al., 2018)    QMIX, mixed_loss
    rmaddpg   an actor that climbs a critic of everyone's actions (Lowe et al., 2017)           Critic, actor_critic_losses
    rmatd3    the same with two critics, smoothed targets and a delayed actor (Ackermann et al., 2019)
    dgn_atoc  Q-learning on attention between agents, behind a gate (Jiang et al., 2018)        DGN, gated_losses

Shapes: T steps, E episodes, N agents, F inputs, A actions, C channels. All agents share their weights.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import baselines_onpolicy as onpolicy
import envs
import informarl
import runlog
import stacked
from baselines_onpolicy import LOSS_FLAGS, PPO_FLAGS, RANGE_FLAGS, Method
from informarl import Received, Rollout
from sensing import EPISODE_AXIS, View, World, time_limit

A = len(envs.MOVES)

# ---------------------------------------------------------------------------------------------------------------------
# Flags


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
    exploration_steps: int = 10_000
    """steps over which the chance of a random action falls from 1 to 0.05"""
    logit_penalty: float = 0.01
    """weight of the actor's squared logits, which keeps its softmax from saturating"""


RECURRENT: dict[str, object] = {"information": "global", "gru": True, "layer_norm": True}
MIXING = Method(
    defaults=RECURRENT | {"reward": "team", "imputer": "interpolate"},  # they exist to split one reward among agents
    unused=[*RANGE_FLAGS, "reward", "logit_penalty"],
)
METHODS = {
    "rvdn": MIXING,
    "rqmix": MIXING,
    "rmaddpg": Method(defaults=RECURRENT, unused=[*RANGE_FLAGS, *LOSS_FLAGS, "gru"]),
    # TD3 draws its target actions, so a softer actor flattens Q, which softens it further: at 0.01 long runs collapse.
    "rmatd3": Method(defaults=RECURRENT | {"logit_penalty": 0.001}, unused=[*RANGE_FLAGS, *LOSS_FLAGS, "gru"]),
    "dgn_atoc": Method(
        defaults={"batch_size": 8, "learning_rate": 1e-3},
        unused=[*LOSS_FLAGS, "gru", "layer_norm", "logit_penalty"],
    ),
}


def flags(algo: str, recipe: str = "tuned") -> type[Args]:
    """The class of a method's settings: `train(flags("rqmix")(num_agents=7))`."""
    defaults, unused = METHODS[algo]
    without_ppo = Method(defaults | {"num_minibatches": 1}, [*unused, *PPO_FLAGS, "ent_coef"])
    return onpolicy.method_flags(Args, algo, recipe, without_ppo)


# ---------------------------------------------------------------------------------------------------------------------
# What all five share


class Batch(NamedTuple):
    view: View  # T + 1 steps, with each agent's whole input in `own`
    actions: Annotated[Tensor, "T E N 1"]
    rewards: Annotated[Tensor, "T E N 1"]
    usable: Annotated[Tensor, "T E N 1"]  # the steps that each agent may learn from


def one_hot(actions: Annotated[Tensor, "... 1"]) -> Annotated[Tensor, "... A"]:
    return (actions == torch.arange(A, device=actions.device)).float()


def best_action(values: Annotated[Tensor, "... A"]) -> Annotated[Tensor, "... 1"]:
    return values.max(-1, keepdim=True).indices


class Policy(nn.Module):
    """Turns Q-values, or an actor's logits, into the epsilon-greedy log-probabilities that informarl.act draws from."""

    def __init__(self, args: Args, world: World) -> None:
        super().__init__()
        self.has_logits = args.algo in ("rmaddpg", "rmatd3")
        self.epsilon = nn.Buffer(torch.tensor(1.0))
        self.net = DGN(args, world) if args.algo == "dgn_atoc" else informarl.Network(args, world, critic=False)

    def forward(self, view: View, memory: Tensor | None = None) -> tuple[Annotated[Tensor, "T E N A"], Tensor | None]:
        values, memory = self.net(view, memory)
        if not self.training:  # for informarl.probe: the values show an edit to the network where the choice may not
            return values, memory
        choice = values.softmax(-1) if self.has_logits else one_hot(best_action(values))
        chances = self.epsilon / A + (1 - self.epsilon) * choice
        return chances.log(), memory


def td_target(args: Args, rewards: Annotated[Tensor, "T E N 1"], values: Annotated[Tensor, "T+1 E Nor1 1"]) -> Tensor:
    """y_t = r_t + gamma V_{t+1}. The time limit is no terminal state, unless --time-limit-ends says so."""
    if args.reward == "team":
        rewards = rewards.sum(2, keepdim=True)
    y = rewards + args.gamma * values[1:]
    if args.time_limit_ends:
        y[-1] -= args.gamma * values[-1]
    return y


# ---------------------------------------------------------------------------------------------------------------------
# RVDN and RQMIX. Q_tot never falls when a Q_i rises, so the best joint action is each agent's own best.


class VDN(nn.Module):
    """Q_tot = sum_i Q_i."""

    def forward(self, q: Annotated[Tensor, "T E N 1"], inputs: Tensor) -> Annotated[Tensor, "T E 1 1"]:
        return q.sum(2, keepdim=True)


class QMIX(nn.Module):
    """Q_tot = |w2(s)| . ELU(|W1(s)|' q + b1(s)) + b2(s), where the state s is all agents' inputs."""

    def __init__(self, args: Args, world: World, width: int = 32) -> None:
        super().__init__()
        state_size = world.observe().flat().numel()
        C = args.hidden_size
        self.sizes = [width, C, C, C]  # one matrix gives b1, and the hidden layers of W1, w2 and b2
        self.first = nn.Linear(state_size, sum(self.sizes))
        self.w1 = nn.Linear(C, args.num_agents * width)
        self.w2 = nn.Linear(C, width)
        self.b2 = nn.Linear(C, 1)

    def forward(self, q: Annotated[Tensor, "T E N 1"], inputs: Annotated[Tensor, "T E N F"]) -> Annotated[Tensor, "T E 1 1"]:
        # Hypernetworks turn the state into the mixer's weights.
        b1, for_w1, for_w2, for_b2 = self.first(inputs.flatten(2)).split(self.sizes, 2)
        w1 = self.w1(for_w1.relu())
        w2 = self.w2(for_w2.relu())  # (T, E, width)
        b2 = self.b2(for_b2.relu())  # (T, E, 1)

        w1 = w1.abs().unflatten(2, (q.shape[2], -1))  # (T, E, N, width)
        hidden = F.elu((w1 * q).sum(2) + b1)  # (T, E, width)
        total = (w2.abs() * hidden).sum(2, keepdim=True) + b2
        return total[..., None]


def mixed_loss(learner: Learner, batch: Batch) -> Tensor:
    """(Q_tot - y)^2 with double Q-learning: the network picks each next action, and the target network values it."""
    inputs = batch.view.own
    q, _ = learner.actor.net(batch.view)  # (T + 1, E, N, A)
    with torch.no_grad():
        target_q, _ = learner.target_net(batch.view)
        best = target_q.gather(3, best_action(q))
        y = td_target(learner.args, batch.rewards, learner.target_critic(best, inputs))

    taken = q[:-1].gather(3, batch.actions)
    taken = taken.where(batch.usable, taken.detach())  # the Q_i of a lost record counts in Q_tot, but is not trained
    total = learner.critic(taken, inputs[:-1])
    return informarl.average((total - y).square(), batch.usable.any(2, keepdim=True))


# ---------------------------------------------------------------------------------------------------------------------
# RMADDPG and RMATD3


def from_each(x: Annotated[Tensor, "T E N F"]) -> Annotated[Tensor, "T E N N*F"]:
    """Everyone's x as each agent lists it, its own first. One critic can then serve them all."""
    return torch.cat([x.roll(-k, 2) for k in range(x.shape[2])], 3)


class Critic(nn.Module):
    """Q_i(s, a_1 ... a_N) with a memory. Agent i's input covers the world; the others' local observations complete s."""

    def __init__(self, args: Args, world: World) -> None:
        super().__init__()
        example = world.observe()
        N = args.num_agents
        C = args.hidden_size
        self.local = example.own.shape[-1]  # an input starts with this many numbers of local observation
        self.state = nn.Linear(example.flat().shape[-1] + (N - 1) * self.local, C)
        self.action = nn.Linear(N * A, C, bias=False)
        self.trunk = nn.Sequential(*informarl.hidden_layers(args, C, C)[1:])  # the two above are its first Linear
        self.gru = stacked.GRU(C, C)
        self.head = nn.Linear(C, 2 if args.algo == "rmatd3" else 1)

    def forward(
        self, inputs: Annotated[Tensor, "T E N F"], joint: Annotated[Tensor, "T E N N*A"]
    ) -> tuple[Annotated[Tensor, "T E N heads"], Callable[[Tensor], Tensor]]:
        """The Q of the stored actions, and a function that gives the Q of other joint actions.

        Those are tried one step at a time: the memory always advances on what really happened.
        """
        T, E, N, _ = inputs.shape
        all_local = from_each(inputs[..., : self.local])
        others_local = all_local[..., self.local :]
        state = self.state(torch.cat([inputs, others_local], 3).flatten(0, 2))  # (T * E * N, C)
        x = self.trunk(state + self.action(joint.flatten(0, 2)))
        memory, _ = self.gru(x.unflatten(0, (T, E * N)))

        def had_they_played(other: Annotated[Tensor, "T E N N*A"]) -> Tensor:
            before = F.pad(memory.detach()[:-1], (0, 0, 0, 0, 1, 0))  # the memory before each step, blank at the first
            x = self.trunk(state.detach() + self.action(other.flatten(0, 2)))
            after, _ = self.gru(x[None], before.flatten(0, 1)[None])  # all steps at once, as sequences of length 1
            return self.head(after).view(T, E, N, -1)

        return self.head(memory).view(T, E, N, -1), had_they_played


def actor_critic_losses(learner: Learner, batch: Batch, with_actor: bool) -> tuple[Tensor, Tensor | None]:
    """The critic's (Q - y)^2, and the actor's -Q with its own action drawn anew and the others' as they were stored."""
    args = learner.args
    inputs = batch.view.own
    joint = from_each(informarl.with_blank_step(one_hot(batch.actions)))  # (T + 1, E, N, N * A)

    # y = r + gamma Q'(s', a'), where the target actors choose a'.
    with torch.no_grad():
        logits, _ = learner.target_net(batch.view)
        if args.algo == "rmatd3":  # target smoothing, for discrete actions: draw them
            logits = F.gumbel_softmax(logits)
        _, target_q = learner.target_critic(inputs, joint)
        values = target_q(from_each(one_hot(best_action(logits))))
        y = td_target(args, batch.rewards, values.amin(3, keepdim=True))  # the smaller head overestimates less

    q, had_they_played = learner.critic(inputs[:-1], joint[:-1])
    critic_loss = (q - y).square().mean()
    if not with_actor:
        return critic_loss, None

    logits, _ = learner.actor.net(batch.view)
    logits = logits[:-1]
    own = F.gumbel_softmax(logits, hard=True)  # a one-hot, with the softmax's gradient
    others = joint[:-1, ..., A:]
    first_head = had_they_played(torch.cat([own, others], 3))[..., 0].mean()
    return critic_loss, args.logit_penalty * logits.square().mean() - first_head


# ---------------------------------------------------------------------------------------------------------------------
# DGN with ATOC's gate


class DGN(nn.Module):
    """An encoder, two rounds of attention over itself and the agents that it senses, and Q-values from all three."""

    def __init__(self, args: Args, world: World) -> None:
        super().__init__()
        size = onpolicy.input_width(args, world.observe())
        C = args.hidden_size
        self.encode = nn.Linear(size, C)
        self.head = nn.Linear(3 * C, A)
        self.layers = nn.ModuleList(informarl.FoldedAttention(C, heads=1) for _ in range(2))
        self.gate = nn.Sequential(*informarl.hidden_layers(args, size, C), nn.Linear(C, 1))  # the logit of listening

    def inputs(self, view: View) -> Tensor:
        return onpolicy.padded(view, self.encode.in_features)

    def q(self, view: View, listening: Annotated[Tensor, "T E N 1"]) -> Annotated[Tensor, "T E N A"]:
        itself = torch.eye(view.own.shape[2], dtype=torch.bool, device=listening.device)
        heard = (onpolicy.links(view) & listening) | itself
        states = [self.encode(self.inputs(view)).relu()]
        for layer in self.layers:
            states.append(onpolicy.listen(layer, states[-1], heard))
        return self.head(torch.cat(states, 3))

    def forward(self, view: View, memory: None = None) -> tuple[Annotated[Tensor, "T E N A"], None]:
        listening = self.gate(self.inputs(view)) > 0
        return self.q(view, listening), None


def gated_losses(learner: Learner, batch: Batch) -> tuple[Tensor, Tensor]:
    """Each agent's (Q - y)^2, and the gate's cross-entropy: it learns to open where listening raises max Q the most."""
    net = learner.actor.net
    assert isinstance(net, DGN)
    view = batch.view

    # Q is trained with gates open and shut at random, or the two could not be compared.
    listening = torch.rand_like(view.own[..., :1]) < 0.5
    q = net.q(view, listening)
    with torch.no_grad():
        target_q, _ = learner.target_net(view)
        y = td_target(learner.args, batch.rewards, target_q.amax(3, keepdim=True))

        # The worth of listening is max Q with the gate open, less max Q with it shut.
        otherwise = net.q(view, ~listening)
        difference = q.amax(3, keepdim=True) - otherwise.amax(3, keepdim=True)
        worth = torch.where(listening, difference, -difference)
        standardised = (worth - worth.mean()) / (worth.std() + 1e-8)
        label = (standardised + 0.5).clamp(0, 1)

    q_loss = (q[:-1].gather(3, batch.actions) - y).square().mean()
    gate_loss = F.binary_cross_entropy_with_logits(net.gate(net.inputs(view)), label)
    return q_loss, gate_loss


# ---------------------------------------------------------------------------------------------------------------------
# The learner


class Learner(informarl.Learner):
    """Adds target networks, and a ring of episodes as they arrived. Its `moments` are those of the rewards."""

    args: Args
    actor: Policy
    logged = "losses/policy_loss", "losses/value_loss", "charts/epsilon", "charts/usable_share", "charts/imputation_rmse"

    @staticmethod
    def make_network(args: Args, world: World, critic: bool) -> nn.Module:
        if not critic:
            return Policy(args, world)
        if args.algo == "rvdn":
            return VDN()
        if args.algo == "rqmix":
            return QMIX(args, world)
        if args.algo == "dgn_atoc":
            return nn.Identity()  # it has no critic
        return Critic(args, world)

    def __init__(self, args: Args) -> None:
        super().__init__(args)
        self.target_net = copy.deepcopy(self.actor.net).requires_grad_(False)  # copies that no gradient moves
        self.target_critic = copy.deepcopy(self.critic).requires_grad_(False)

        world = informarl.example_world(args)
        example = world.observe()
        _, N, input_size = example.flat().shape
        self.records = envs.Records([input_size], [A])  # an agent's whole input, and not only its local observation
        self.imputer = informarl.make_imputer(args, self.records)

        T = time_limit(args)
        size = args.buffer_size
        K = len(example.nodes) if args.algo == "dgn_atoc" else 0  # only DGN needs to know who sensed whom
        floats = args.num_seeds * (T + 1) * max(size, args.batch_size) * N * input_size
        runlog.require_memory(4 * floats, "Lower --buffer-size, --batch-size, --num-agents or --num-seeds.")
        self.inputs = nn.Buffer(torch.zeros(T + 1, size, N, input_size))
        self.sender = nn.Buffer(torch.zeros(K, T + 1, size, N, 1, dtype=torch.long))
        self.sensed = nn.Buffer(torch.zeros(K, T + 1, size, N, 1, dtype=torch.bool))
        self.actions = nn.Buffer(torch.zeros(T, size, N, 1, dtype=torch.long))
        self.rewards = nn.Buffer(torch.zeros(T, size, N, 1))
        self.usable = nn.Buffer(torch.zeros(T, size, N, 1, dtype=torch.bool))
        self.episodes = nn.Buffer(torch.tensor(0))  # stored so far
        self.updates = nn.Buffer(torch.tensor(0))

    def receive(self, sent: Rollout, train_imputer: bool = True) -> Received:
        """An agent's whole input takes the place of its local observation, and is lost and imputed as one."""
        view = sent.view._replace(own=sent.view.flat(), nodes=sent.view.nodes[:0])
        received = super().receive(sent._replace(view=view), train_imputer)
        if self.link.lossy and self.imputer is None:  # a GRU meets no blank inputs when it acts, so hold the last that came
            for before, now in pairwise(received.view.own):
                arrived = now.any(2, keepdim=True)
                now.copy_(torch.where(arrived, now, before))
        return received

    def store(self, received: Received) -> None:
        """Write the episodes over the oldest in the ring."""
        view, actions, rewards, *_, usable = received
        slots = (self.episodes + torch.arange(self.args.num_envs, device=actions.device)) % self.args.buffer_size
        K = len(self.sender)
        self.inputs.index_copy_(EPISODE_AXIS, slots, view.own)
        self.sensed.index_copy_(EPISODE_AXIS, slots, view.sensed[:K])
        self.sender.index_copy_(EPISODE_AXIS, slots, view.sender[:K])
        self.actions.index_copy_(EPISODE_AXIS, slots, actions)
        self.rewards.index_copy_(EPISODE_AXIS, slots, rewards)
        self.usable.index_copy_(EPISODE_AXIS, slots, usable)
        self.episodes.add_(len(slots))
        self.moments.learn(rewards.where(usable, torch.nan).reshape(1, -1, 1))
        self.record("charts/usable_share", usable.float().mean())

    def sample(self) -> Batch:
        """Random stored episodes, with standardised rewards."""
        stored = min(int(self.episodes), self.args.buffer_size)
        slots = torch.randint(stored, (self.args.batch_size,), device=self.inputs.device)

        def take(ring: Tensor) -> Tensor:
            return ring.index_select(EPISODE_AXIS, slots)

        inputs = take(self.inputs)
        no_edges = inputs[None][:0]
        view = View(inputs, nodes=no_edges, distance=no_edges, sensed=take(self.sensed), sender=take(self.sender))
        mean, deviation = self.moments()
        rewards = (take(self.rewards) - mean) / deviation
        return Batch(view, take(self.actions), rewards, take(self.usable))

    def update(self, batch: Batch) -> None:
        algo = self.args.algo
        policy_loss = None
        if algo in ("rvdn", "rqmix"):
            value_loss = mixed_loss(self, batch)
        elif algo == "dgn_atoc":
            value_loss, policy_loss = gated_losses(self, batch)
        else:
            with_actor = algo == "rmaddpg" or int(self.updates) % 2 == 1  # TD3 moves its actor on every second update
            value_loss, policy_loss = actor_critic_losses(self, batch, with_actor)

        if policy_loss is not None:  # the actor's loss runs through the critic, but must not move it
            policy_loss.backward(inputs=list(self.actor.parameters()))
            self.record("losses/policy_loss", policy_loss)
        self.descend(value_loss)
        self.record("losses/value_loss", value_loss)
        self.updates.add_(1)

        # Each target moves a share tau of the way towards its network.
        for name, target in self.targets.items():
            target.flat.lerp_(self.optimisers[name].flat, self.args.tau)

    @cached_property
    def targets(self) -> dict[str, stacked.Flat]:
        """The weights of each target network as one row, by the name of the network that it follows."""
        rows = {}
        for name, net, target in ("actor", self.actor.net, self.target_net), ("critic", self.critic, self.target_critic):
            twins = zip(net.parameters(), target.parameters(), strict=True)
            following = [slow for weight, slow in twins if weight.requires_grad]
            if following:  # VDN's sum has no weights, and DGN has no critic
                rows[name] = stacked.flatten(following)
        return rows

    def learn(self, received: Received) -> None:
        self.store(received)
        steps = int(self.episodes) * len(received.actions)

        self.actor.epsilon.fill_(max(0.05, 1 - 0.95 * steps / self.args.exploration_steps))
        self.record("charts/epsilon", self.actor.epsilon)

        while self.updates < steps // self.args.update_every:
            self.update(self.sample())
        for name, target in self.targets.items():
            stacked.require_in_row(f"target {name}", target)


@runlog.entry_point
def train(args: Args) -> dict[str, Any]:
    onpolicy.check_method(args, args.algo)
    runlog.require(args, "batch_size update_every exploration_steps", "above 0", lambda x: x > 0)
    runlog.require(args, "update_every", "at most --total-timesteps", lambda x: x <= args.total_timesteps)
    runlog.require(args, "buffer_size", f"at least --num-envs, {args.num_envs}", lambda x: x >= args.num_envs)
    runlog.require(args, "tau logit_penalty", "between 0 and 1", lambda x: 0 <= x <= 1)
    if args.algo in ("rvdn", "rqmix") and args.lossy and args.imputer == "none" and args.update_rule != "drop":
        raise runlog.UserError("Q_tot needs every agent's record. Leave out --imputer none, or add --update-rule drop.")
    return informarl.training_loop(args, Learner, "baselines_offpolicy")


def load_actors(saved: dict[str, Any], run_dir: str) -> tuple[informarl.Args, list[nn.Module]]:
    return informarl.load_actors(saved, run_dir, flags(saved["args"]["algo"], saved["args"]["recipe"]), Learner)


def main() -> None:
    algo, recipe = onpolicy.peek_method(METHODS)
    runlog.cli(train, flags(algo, recipe))


if __name__ == "__main__":
    main()
