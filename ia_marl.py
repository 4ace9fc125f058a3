"""IA-MARL: MADDPG that keeps learning when agents' records (o, a, r) are lost on the way to the learner.

    play -> lose records | impute (gain.py) -> mask -> replay -> update
                         ^ the wall: to its right a lost value is NaN, and only the imputer makes it a number

In MADDPG each agent i has an actor mu_i, which sees its own observation alone, and a critic Q_i, which sees everyone's
observations and actions and is used only in training. IA-MARL adds the imputer, and a mask: agent i learns from a step
only if its own records arrived, so that just the other agents' part is ever made up.

    Eq. 6 to 12   GAIN                                                            gain.py
    Eq. 13        L = E[(Q_i(o, a) - y)^2],  y = r_i + gamma Q'_i(o', mu'(o'))    critic_loss
    Eq. 14        climb Q_i(o, a) with a_i = mu_i(o_i)                            actor_loss
    Eq. 15        D_i = the steps with m_{i,t} m_{i,t+1} = 1                      envs.Link.usable, Replay
    Eq. 16, 17    the share of steps that are usable                              envs.Link.usable_share, updates_due
    Alg. 2        the loop                                                        train

Eqs. 1 to 4, DDPG and MADDPG, are Eqs. 13 and 14 with nothing lost, and Eq. 9 restates Eq. 5.
Read on from the top: 1. flags, 2. networks, 3. data, 4. losses, 5. the loop. Parts 6 to 8 score, check and load a run.

Shapes: S seeds, E episodes, T steps, N agents, B samples, C columns; O and A are the largest observation and action.
Each agent of each seed has an actor and a critic of its own. All S * N are rows of one batched matmul (stacked.py).
"""

import copy
import inspect
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

import envs
import gain
import runlog
import stacked
from runlog import UserError

# 1. Flags

Recipe = Literal["tuned", "tag", "paper"]


@dataclass
class Args(runlog.RunArgs, envs.LossArgs):
    """Train MADDPG on records that are lost at random, filling the holes with GAIN (the IA-MARL paper)."""

    env_id: str = "speaker_listener"
    """speaker_listener, tag, or any module with a PettingZoo parallel_env(), such as mpe2.simple_spread_v4"""
    num_pairs: int = 1
    """speaker-listener pairs"""
    num_predators: int = 3
    """predators in tag"""
    env_kwargs: str = "{}"
    """options for a module's parallel_env(), as a JSON object"""
    recipe: Recipe = "tuned"
    """sets the other flags' defaults, which --recipe NAME --help shows; left out, it is tag for --env-id tag"""
    total_timesteps: int | None = None
    """joint environment steps per seed, pre-training not counted (None: 200,000, and more with loss or a larger team)"""
    num_envs: int = 20
    """episodes that each seed plays side by side between rounds of updates"""

    imputer: Literal["gain", "random", "token", "mean", "interpolate", "residual"] = "gain"
    """what fills the holes"""
    pretrain_episodes: int | None = None
    """N_pre: episodes that train the imputer before the agents start afresh (None: 4000 for the paper's gain, else 0)"""
    window: int = 1
    """steps on each side of a hole that gain and residual see"""
    imputer_steps: int = 1
    """gradient steps of the imputer on each five new episodes"""
    gain_hiding: float = gain.HIDING
    """share of the arrived records that GAIN's generator must reproduce without seeing them"""

    critic: Literal["central", "local"] = "central"
    """central sees every agent (MADDPG), local only its own (DDPG)"""
    hidden_size: int = 64
    """width of the two hidden layers"""
    standardise: bool = True
    """shift and scale each observed number by its running mean and deviation"""
    actor_weight_scale: float = 2.0
    """size of the actors' starting weights, against torch's usual one"""
    exploration_noise: float = 1.0
    """standard deviation of the Gaussian noise on continuous actions, which lie in [-1, 1]"""
    deploy_target: bool = True
    """score and deploy the target actors: as running averages of the actors, they are free of Adam's jitter"""

    learning_rate: float = 0.005
    """Adam's step size for the critics"""
    actor_learning_rate: float = 0.001
    """Adam's step size for the actors"""
    weight_decay: float = 0.1
    """AdamW's decay of the critics' weights, which keeps them from memorising the few steps that heavy loss leaves"""
    gamma: float = 0.85
    """the discount factor"""
    tau: float = 0.01
    """how far a target network moves towards its network on each update"""
    max_grad_norm: float = 0.5
    """each network's gradient is clipped to this length"""
    logit_penalty: float = 1e-3
    """weight of the squared actor output before tanh, which keeps tanh from saturating"""
    diversity_weight: float = 0.03
    """weight of the actors' penalty for giving different observations the same action (see diversity_penalty)"""
    buffer_size: int = 1_000_000
    """steps that the replay buffer holds"""
    batch_size: int = 256
    """samples in each agent's update"""
    update_every: float | None = 50
    """environment steps between updates (None: the paper's 100 / the usable share of steps)"""
    learning_starts: int = 1024
    """the first update comes after this many steps / the usable share"""

    pool: bool = True
    """tag: score each side against the project's fixed opponents; --no-pool scores it against the other side"""
    against: tuple[str, ...] = ()
    """tag: score against this run in place of the pool; given two runs, the first's predators and the second's prey"""
    eval_every: int = 25_000
    """steps between rows of the log, each with an evaluation on a fifth of --eval-episodes"""
    eval_episodes: int = 500
    """episodes of the final test, which are the same for every seed and method"""


@dataclass
class TagArgs(Args):
    """Train IA-MARL on tag, where actors and target networks must move fast to keep up with an opponent that learns."""

    recipe: Recipe = "tag"
    env_id: str = "tag"
    actor_learning_rate: float = 0.005
    tau: float = 0.1


@dataclass
class PaperArgs(Args):
    """Train IA-MARL with every setting that the paper states, or takes over from MADDPG."""

    recipe: Recipe = "paper"
    total_timesteps: int | None = 600_000
    gain_hiding: float = 0.0
    learning_rate: float = 0.01
    actor_learning_rate: float = 0.01
    weight_decay: float = 0.0
    gamma: float = 0.95
    diversity_weight: float = 0.0
    batch_size: int = 1024
    update_every: float | None = None


RECIPES: dict[str, type[Args]] = {"tuned": Args, "tag": TagArgs, "paper": PaperArgs}


def make_env(args: Args, batch: int) -> tuple[envs.Team, envs.Play]:
    """`batch` copies of the world, and the function that plays one episode in each. Only this knows the scenarios."""
    world: envs.World
    if args.env_id == "speaker_listener":
        world = envs.SpeakerListener(batch, args.num_pairs)
    elif args.env_id == "tag":
        world = envs.Tag(batch, args.num_predators)
    else:
        import zoo

        bridge = zoo.Bridge(args.env_id, zoo.parse_options(args.env_kwargs), batch, one_copy=args.num_envs == 1)
        return bridge, bridge.play
    return world, partial(envs.play, world)


def make_imputer(args: Args, groups: Annotated[Tensor, "C"]) -> gain.Imputer:
    """`groups` says which agent each column belongs to."""
    if args.imputer == "gain":
        return gain.GAIN(args.num_seeds, groups, args.window, args.imputer_steps, hiding=args.gain_hiding)
    import imputers

    return imputers.make(args.imputer, args.num_seeds, groups, args.window, args.imputer_steps)


# 2. Networks


class Agents(nn.Module):
    """Every actor and critic, with its target and its optimiser. stacked.py says how to add a network."""

    def __init__(
        self, args: Args, obs_sizes: list[int], action_sizes: list[int], discrete: Sequence[bool | list[int]]
    ) -> None:
        super().__init__()
        self.args = args
        self.obs_sizes = obs_sizes
        self.action_sizes = action_sizes
        self.discrete = discrete
        S, N = args.num_seeds, len(obs_sizes)
        O, A = max(obs_sizes), max(action_sizes)

        # Agents differ in size, so the smaller are padded with zeros. These masks are True for the real numbers.
        self.obs_used = envs.padding_mask(obs_sizes)  # (N, O)
        self.action_used = envs.padding_mask(action_sizes)  # (N, A)
        self.one_hots = envs.one_hot_masks(action_sizes, discrete)  # (choices, N, A); empty if all actions are continuous
        self.continuous = self.action_used & ~self.one_hots.any(0)  # (N, A)

        # The actor mu_i(o_i).
        # With torch's usual small weights, a new actor gives almost the same action whatever it sees. Its first
        # gradients then push all inputs the same way, until tanh saturates and can no longer part them. Larger
        # starting weights and standardised observations make actions differ from the start, and a slow actor keeps them so
        # until its critic has something to say.
        actor_sizes = [O, args.hidden_size, args.hidden_size, A]
        self.actor = stacked.MLP(S * N, actor_sizes, self.obs_used.repeat(S, 1), args.actor_weight_scale)
        self.target_actor = self.actor.make_target()
        self.actor_adam = stacked.Adam(self.actor, args.actor_learning_rate, args.max_grad_norm)

        # The critic Q_i(o, a).
        self.critic = self.make_critic()
        self.target_critic = self.critic.make_target()
        self.critic_adam = stacked.Adam(self.critic, args.learning_rate, args.max_grad_norm, args.weight_decay)

        self.moments = stacked.Moments(S, N * O) if args.standardise else None
        stacked.require_as_drawn(self)
        self.restart()

    def make_critic(self) -> stacked.MLP:
        """A new critic for each agent of each seed. It reads observations, and then actions."""
        S, N = self.args.num_seeds, len(self.obs_sizes)
        if self.args.critic == "central":  # MADDPG: those of every agent
            used = torch.cat([self.obs_used.flatten(), self.action_used.flatten()]).expand(N, -1)
        else:  # DDPG: only its own
            used = torch.cat([self.obs_used, self.action_used], 1)
        sizes = [used.shape[1], self.args.hidden_size, self.args.hidden_size, 1]
        return stacked.MLP(S * N, sizes, used.repeat(S, 1))

    def restart(self) -> None:
        """Start afresh, at first and again after pre-training: new weights for every network, and fresh optimisers."""
        stacked.restart(self)
        # Set any starting weights of your own here, and clear any other state that you have added.
        stacked.update_targets(self, tau=torch.ones(len(self.actor.flat)))  # each target starts as a copy

    def standardise(self, obs: Annotated[Tensor, "S N O B"]) -> Annotated[Tensor, "S N O B"]:
        """(o - mean) / deviation. It also takes a batch's observations, which have one more axis after S."""
        if self.moments is None:
            return obs
        mean, deviation = self.moments()  # (S, 1, N * O)
        shape = (len(obs),) + (1,) * (obs.ndim - 4) + (*self.obs_used.shape, 1)
        standardised = (obs - mean.view(shape)) / deviation.view(shape)
        return standardised.clamp(-10, 10)  # a number that has hardly varied so far may yet jump

    def logits(self, net: stacked.MLP, obs: Annotated[Tensor, "S N O B"], frozen: bool) -> Annotated[Tensor, "S N A B"]:
        """An actor's output before it is squashed into an action."""
        return net(obs.flatten(0, 1), frozen).unflatten(0, obs.shape[:2])

    def squash(self, logits: Annotated[Tensor, "S N A B"], sample: bool = False) -> Annotated[Tensor, "S N A B"]:
        """From logits to actions. In the paper's worlds that is just tanh."""
        actions = logits.tanh()
        if len(self.one_hots) > 0:  # some of PettingZoo's are discrete
            actions = stacked.gumbel_softmax(logits, self.one_hots, sample, elsewhere=actions)
        return actions * self.action_used[..., None]

    def mu(self, net: stacked.MLP, obs: Annotated[Tensor, "S N O B"], sample: bool = False) -> Annotated[Tensor, "S N A B"]:
        """a_i = mu_i(o_i), by the actors or their targets."""
        return self.squash(self.logits(net, obs, frozen=True), sample)

    def act(self, obs: Annotated[Tensor, "N O S*E"], explore: bool = False) -> Annotated[Tensor, "N A S*E"]:
        """The policy as a world calls it. The first E worlds are seed 0's, the next E seed 1's, and so on."""
        by_seed = obs.unflatten(2, (self.args.num_seeds, -1)).permute(2, 0, 1, 3)  # (S, N, O, E)
        net = self.target_actor if self.args.deploy_target and not explore else self.actor
        actions = self.mu(net, self.standardise(by_seed), sample=explore)
        if explore:  # a_i = mu_i(o_i) + noise; a discrete action has already been drawn at random
            noise = torch.randn_like(actions)
            actions.addcmul_(noise, self.continuous[..., None], value=self.args.exploration_noise)
            actions.clamp_(-1, 1)
        return actions.permute(1, 2, 0, 3).flatten(2)

    def q(
        self, net: stacked.MLP, obs: Annotated[Tensor, "S N N O B"], actions: Annotated[Tensor, "S N N A B"], frozen: bool
    ) -> Annotated[Tensor, "S*N B"]:
        """Q_i(o, a), on agent i's own batch. With `frozen`, the critic's weights get no gradient."""
        if self.args.critic == "central":
            inputs = torch.cat([obs.flatten(2, 3), actions.flatten(2, 3)], 2)  # (S, N, N * O + N * A, B)
        else:
            inputs = torch.cat([own(obs), own(actions)], 2)  # (S, N, O + A, B)
        return net(inputs.flatten(0, 1), frozen).squeeze(1)


# 3. Data


class Received(NamedTuple):
    """All that the learner knows of a rollout. It knows who was in play, whatever was lost."""

    table: Annotated[Tensor, "S E T+1 C"]  # the records, laid out by envs.Records, with NaN for each lost value
    exists: Annotated[Tensor, "S E T+1 C"]  # False where there was never a value
    arrived: Annotated[Tensor, "S*E T+1 N"]  # the paper's m
    acted: Annotated[Tensor, "S*E T+1 N"]  # these two are those of envs.Episodes
    live: Annotated[Tensor, "S*E T+1 N"]


class Batch(NamedTuple):
    """One batch for each agent. x[s, i, j] is agent j's data within the batch that agent i of seed s learns from."""

    obs: Annotated[Tensor, "S N N O B"]
    actions: Annotated[Tensor, "S N N A B"]
    rewards: Annotated[Tensor, "S N N 1 B"]
    next_obs: Annotated[Tensor, "S N N O B"]
    next_live: Annotated[Tensor, "S N N 1 B"]  # 0 after a real ending, and 1 otherwise, also after a time limit


def own(x: Annotated[Tensor, "S N N F B"]) -> Annotated[Tensor, "S N F B"]:
    """x[s, i, i]: each agent's own data within its own batch."""
    return x.diagonal(dim1=1, dim2=2).movedim(-1, 1)


class Replay(nn.Module):
    """The data sets D_i of Eq. 15.

    They overlap, so a row (one step of all agents) is stored once, in a ring. Each agent has a queue of the slots of
    that ring that are in its D_i. Slot 0 of ring and queue is a bin for whatever is not kept, so that a write has the
    same shape however much was lost, as a CUDA graph requires.

    For example, let four rows arrive, of which the last is padding. A running count of the kept ones gives their slots:

        keep                  1 1 1 0      slots in the ring       1 2 3 0
        usable for agent 0    1 0 0 0      its queue gains slot    1
        usable for agent 1    1 1 0 0      its queue gains slots   1 2
    """

    def __init__(self, seeds: int, capacity: int, agents: int, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.capacity = capacity
        self.widths = [agents * obs_size, agents * action_size, agents, agents]  # a row is o, a, r and live
        bytes_per_row = 4 * sum(self.widths) + 5 * agents
        runlog.require_memory(
            seeds * capacity * bytes_per_row, "Lower --num-seeds, --num-envs, --buffer-size or the team's size."
        )

        self.rows = nn.Buffer(torch.zeros(1 + capacity, seeds, sum(self.widths)))
        self.usable = nn.Buffer(torch.zeros(1 + capacity, seeds, agents, dtype=torch.bool))  # whose D_i holds the row
        self.queue = nn.Buffer(torch.zeros(1 + capacity, seeds, agents, dtype=torch.int32))

        # These three only ever count up. D_i is the entries of its queue from `tail` to `head`.
        self.written = nn.Buffer(torch.zeros(seeds, dtype=torch.long))
        self.head = nn.Buffer(torch.zeros(seeds, agents, dtype=torch.long))
        self.tail = nn.Buffer(torch.zeros(seeds, agents, dtype=torch.long))

    def slot(self, count: Tensor) -> Tensor:
        """Where entry number `count`, from 0, of a ring or a queue lies."""
        return 1 + count % self.capacity

    def add(
        self, rows: Annotated[Tensor, "L S width"], keep: Annotated[Tensor, "L S"], usable: Annotated[Tensor, "L S N"]
    ) -> None:
        """Store those of L rows that we `keep`, and add each to the D_i of the agents for whom it is `usable`."""
        seed = torch.arange(len(self.written))
        slots = self.slot(self.written + keep.cumsum(0) - 1) * keep  # (L, S); the other rows go to the bin
        self.tail.add_(self.usable[slots, seed].sum(0))  # the rows being overwritten are the oldest in every queue
        self.rows[slots, seed] = rows
        self.usable[slots, seed] = usable
        self.written.add_(keep.sum(0))

        places = self.slot(self.head + usable.cumsum(0) - 1) * usable  # (L, S, N)
        self.queue.scatter_(0, places, slots[..., None].expand_as(places).int())
        self.head.add_(usable.sum(0))

        # Empty the bins. An agent with no data yet samples them, and sits the update out.
        self.rows[0].zero_()
        self.queue[0].zero_()

    def sample(self, batch_size: int) -> Batch:
        """Every agent draws a full batch from its own D_i. Masking one shared batch would be another algorithm."""
        S, N = self.head.shape
        size = self.head - self.tail  # |D_i|
        uniform = torch.rand(batch_size, S, N, dtype=torch.float64, device=size.device)
        draws = self.tail + (uniform * size).long()
        slots = self.queue.gather(0, self.slot(draws) * (size > 0)).permute(1, 2, 0)  # (S, N, B)

        # The next row is in the same episode, because an episode's last row is nobody's usable step.
        next_slots = 1 + slots % self.capacity
        seed = torch.arange(S, device=size.device)[:, None, None]
        index = torch.stack([slots, next_slots]) * S + seed  # rows[slot, seed] is row slot * S + seed once flattened
        rows = self.rows.flatten(0, 1).index_select(0, index.flatten())
        rows = rows.view(2, S, N, batch_size, -1).mT.contiguous()  # (2, S, N, width, B)

        obs, actions, rewards, live = (part.unflatten(3, (N, -1)) for part in rows.split(self.widths, 3))
        now, then = 0, 1
        return Batch(obs[now], actions[now], rewards[now], obs[then], live[then])


# 4. Losses. Each has one value for each agent of each seed, so that no two networks are tied together.


def target_actions(agents: Agents, batch: Batch) -> Annotated[Tensor, "S N N A B"]:
    """a'_j = mu'_j(o'_j) in every agent's batch. The paper leaves this open; as in MADDPG, they are not the stored ones."""
    if agents.args.critic == "central":  # all actors answer for agent 0's batch, then for agent 1's, and so on
        answers = [agents.mu(agents.target_actor, obs, sample=True) for obs in batch.next_obs.unbind(1)]
        actions = torch.stack(answers, 1)
    else:  # a local critic reads only its own agent's action
        actions = agents.mu(agents.target_actor, own(batch.next_obs), sample=True)  # (S, N, A, B)
        actions = actions[:, :, None].expand_as(batch.actions)
    return actions * batch.next_live  # an agent that has left does not act


def td_target(agents: Agents, batch: Batch) -> Annotated[Tensor, "S*N B"]:
    """Eq. 13's y = r_i + gamma Q'_i(o', a'). The target networks move slowly, so that Q does not chase itself."""
    reward = own(batch.rewards).flatten(0, 2)
    alive = own(batch.next_live).flatten(0, 2)
    next_actions = target_actions(agents, batch)
    next_q = agents.q(agents.target_critic, batch.next_obs, next_actions, frozen=True)
    return reward + agents.args.gamma * alive * next_q


def critic_loss(agents: Agents, batch: Batch) -> Annotated[Tensor, "S*N"]:
    """Eq. 13: E[(Q_i(o, a) - y)^2]."""
    y = td_target(agents, batch)
    q = agents.q(agents.critic, batch.obs, batch.actions, frozen=False)
    return (q - y).square().mean(1)


def actor_loss(agents: Agents, batch: Batch) -> Annotated[Tensor, "S*N"]:
    """-E[Q_i(o, a)] with a_i = mu_i(o_i). By the chain rule, its gradient is minus that of Eq. 14."""
    # Agent i acts anew, by its online actor as in Eq. 4. The others' actions are the completed ones from replay.
    logits = agents.logits(agents.actor, own(batch.obs), frozen=False)  # (S, N, A, B)
    own_action = agents.squash(logits, sample=True)
    is_self = torch.eye(batch.obs.shape[1], dtype=torch.bool, device=logits.device)[:, :, None, None]  # (N, N, 1, 1)
    actions = torch.where(is_self, own_action[:, :, None], batch.actions)

    # MADDPG's penalty on large logits: where tanh is flat, no gradient gets through.
    squared = logits.square().mean(3) * agents.action_used  # (S, N, A)
    penalty = squared.sum(2) / agents.action_used.sum(1)

    q = agents.q(agents.critic, batch.obs, actions, frozen=True)
    loss = agents.args.logit_penalty * penalty.flatten() - q.mean(1)
    if agents.args.diversity_weight > 0:
        loss = loss + agents.args.diversity_weight * diversity_penalty(own_action, agents.continuous).flatten()
    return loss


def diversity_penalty(actions: Annotated[Tensor, "S N A B"], counted: Annotated[Tensor, "N A"]) -> Annotated[Tensor, "S N"]:
    """Ours, not the paper's: |Cov(a_i) - I|^2 over the batch. It is least when each number of an action varies on its own.

    Some actions pay only once another agent has learnt to respond to them. Until then Q's gradient is noise, and an
    actor drifts. If it comes to give two situations the same action, nobody can respond to the difference, so no
    gradient ever parts them again. This weak term keeps them apart until Q's gradient, which is far larger, takes over.
    """
    A, B = actions.shape[2:]
    centred = (actions - actions.mean(3, keepdim=True)) * counted[..., None]
    covariance = centred @ centred.mT / B  # (S, N, A, A)
    identity = torch.eye(A, device=actions.device) * counted[..., None]
    return (covariance - identity).square().sum((2, 3))


def update(agents: Agents, batch: Batch, active: Annotated[Tensor, "S*N"]) -> Annotated[Tensor, "2 S*N"]:
    """One step of MADDPG for each agent whose `active` is 1. Returns the critics' and the actors' losses, for the log."""
    batch = batch._replace(obs=agents.standardise(batch.obs), next_obs=agents.standardise(batch.next_obs))

    q_loss = critic_loss(agents, batch)
    agents.critic_adam.step(q_loss, active)

    policy_loss = actor_loss(agents, batch)
    agents.actor_adam.step(policy_loss, active)

    stacked.update_targets(agents, agents.args.tau * active)
    return torch.stack([q_loss, policy_loss]).detach()


def updates_due(args: Args, steps: Annotated[Tensor, "S"], share: Annotated[Tensor, "N"]) -> Annotated[Tensor, "S N"]:
    """How many updates each agent should have made after `steps`. Counting from the start carries every remainder.

    Only a `share` of the steps is in D_i (Eq. 16), so the paper waits 1 / share times as long for each update.
    """
    first = args.learning_starts / share
    period = 100 / share if args.update_every is None else args.update_every
    later_ones = ((steps[:, None] - first) / period).floor()
    return (later_ones + 1).clamp(min=0)


# 5. The loop


class Learner(nn.Module):
    """All that a run learns and remembers, so that its state_dict is the checkpoint. Its methods are the loop's steps."""

    def __init__(self, args: Args, world: envs.Team) -> None:
        super().__init__()
        S, N = args.num_seeds, len(world.names)
        self.args = args

        self.link = make_link(args, world)
        self.share = self.link.usable_share(args.update_rule)  # (N,) Eq. 16 or 17
        imputing = self.link.lossy and args.update_rule != "drop"
        self.total_steps = args.total_timesteps or default_length(self.link, N)
        self.pretrain_episodes = pretraining_length(args) if imputing else 0

        capacity = replay_capacity(args, world, self.total_steps, self.pretrain_episodes)
        self.replay = Replay(S, capacity, N, max(world.obs_sizes), max(world.action_sizes))
        self.agents = Agents(args, world.obs_sizes, world.action_sizes, world.discrete)
        self.records = envs.Records(world.obs_sizes, world.action_sizes)
        self.imputer = make_imputer(args, self.records.owner) if imputing else None

        self.pretrain_left = nn.Buffer(torch.tensor(self.pretrain_episodes))
        self.pretrain_steps = nn.Buffer(torch.zeros(S, dtype=torch.long))
        self.steps = nn.Buffer(torch.zeros(S, dtype=torch.long))
        self.updates = nn.Buffer(torch.zeros(S, N, dtype=torch.float64))  # the turns that each agent has had
        self.losses = nn.Buffer(torch.zeros(2, S * N))  # the latest of each critic and actor
        self.active = torch.zeros(S * N)  # who takes part in the next update

    def transmit(self, episodes: envs.Episodes) -> tuple[Annotated[Tensor, "S E T+1 C"], Received]:
        """The wall. Returns the true records, which only the log's imputation error may read, and what arrives of them."""
        truth = self.records.pack(episodes.obs, episodes.actions, episodes.rewards)  # (S * E, T + 1, C)
        exists = self.records.exists(episodes.acted)
        arrived = self.link.arrivals(episodes.acted)
        table = self.records.lose(truth, exists, arrived, self.link)

        def by_seed(x: Tensor) -> Tensor:
            return x.unflatten(0, (self.args.num_seeds, -1))

        return by_seed(truth), Received(by_seed(table), by_seed(exists), arrived, episodes.acted, episodes.live)

    def train_imputer(self, received: Received) -> None:
        if self.imputer is not None:
            self.imputer.learn(received.table, received.exists)

    def impute(self, received: Received) -> Annotated[Tensor, "S E T+1 C"]:
        if self.imputer is None:  # a row with a hole is then in nobody's data set, and its zeros are never read
            return received.table.nan_to_num()
        return self.imputer.fill(received.table, received.exists)

    def store(self, received: Received, completed: Annotated[Tensor, "S E T+1 C"]) -> None:
        """Add each completed step to the D_i of the agents that may learn from it."""
        S, N = self.updates.shape

        def as_rows(x: Annotated[Tensor, "S*E T+1 N"]) -> Annotated[Tensor, "S L N"]:
            return x.reshape(S, -1, N)  # a seed's episodes, end to end

        # Where episodes vary in length, one seed spends its budget before another. From then on it takes in nothing.
        going = (self.steps < self.total_steps) | (self.pretrain_left > 0)  # (S,)

        usable = as_rows(self.link.usable(received.arrived, received.acted, self.args.update_rule))  # Eq. 15
        usable = usable & going[:, None, None]
        keep = received.exists.any(3).flatten(1) & going[:, None]  # (S, L): not the padding after a short episode
        obs, actions, rewards = self.records.unpack(completed.flatten(1, 2))
        rows = torch.cat([obs.flatten(2), actions.flatten(2), rewards, as_rows(received.live)], 2)
        self.replay.add(rows.transpose(0, 1), keep.T, usable.transpose(0, 1))
        self.steps.add_(as_rows(received.acted).any(2).sum(1) * going)

        if self.agents.moments is not None:  # they learn from observations that arrived, and from no others
            seen = received.table.where(received.exists & going[:, None, None, None], torch.nan)
            seen_obs, _, _ = self.records.unpack(seen.flatten(1, 2), padding=torch.nan)
            self.agents.moments.learn(seen_obs.flatten(2))

    def updates_owed(self) -> Annotated[Tensor, "S*N"]:
        """How many updates each agent makes now. Agents that lose more may update less often."""
        due = updates_due(self.args, self.steps, self.share)
        owed = due - self.updates
        self.updates.copy_(due)
        has_data = self.replay.head > self.replay.tail  # an agent with an empty D_i lets its turn pass
        return (owed * has_data).flatten()

    def learn(self) -> None:
        """One update of the `active` agents."""
        batch = self.replay.sample(self.args.batch_size)
        losses = update(self.agents, batch, self.active)
        self.losses.copy_(losses.where(self.active > 0, self.losses))

    def restart(self) -> None:
        """Pre-training is over. The agents learnt from a poor imputer's guesses, so all but the imputer starts afresh."""
        self.agents.restart()
        self.pretrain_steps.copy_(self.steps)
        for buffer in *self.replay.buffers(), self.steps, self.updates, self.losses:
            buffer.zero_()


@runlog.entry_point
def train(args: Args) -> dict[str, Any]:
    """The paper's Algorithm 2. Returns what summary.json holds."""
    default_to_tag_recipe(args)
    check_flags(args)
    runlog.set_seed(args.seed)
    with runlog.checking_input():
        world, play = make_env(args, args.num_seeds * args.num_envs)
        learner = Learner(args, world)
        opponents = find_opponents(args)
    check_learner(learner, world)
    args.total_timesteps = learner.total_steps

    # Short names for the loop's steps. Read `capture(f, ...)` as plain `f`: only with --cuda-graphs does it do anything,
    # and then it records the step once and replays it.
    graphs = args.cuda_graphs and torch.get_default_device().type == "cuda"
    rollout_graphs = graphs and not isinstance(world, envs.Outside)
    explore = stacked.capture(lambda: play(partial(learner.agents.act, explore=True)), rollout_graphs)
    transmit = stacked.capture(learner.transmit, rollout_graphs)
    train_imputer = stacked.capture(learner.train_imputer, rollout_graphs and learner.imputer is not None)
    impute = stacked.capture(learner.impute, rollout_graphs)
    store = stacked.capture(learner.store, rollout_graphs)
    learn = stacked.capture(learner.learn, graphs)

    with open_run(learner, opponents) as run:
        step = int(learner.steps.min())
        while learner.pretrain_left > 0 or step < learner.total_steps:
            with run.timed("sampling"):
                # 1. Every agent acts on its true observation, with noise. Nothing is lost yet.
                episodes = explore()
                # 2. The records travel to the learner, and some never arrive. From here on, those are NaN.
                truth, received = transmit(episodes)

            with run.timed("imputer_training"):
                # 3. GAIN learns from what did arrive (Algorithm 1).
                train_imputer(received)

            with run.timed("imputing"):
                # 4. It fills the holes (Eq. 9).
                completed = impute(received)
                # 5. Agent i keeps step t only if its own records t and t + 1 both arrived (Eq. 15).
                store(received, completed)

            with run.timed("learning"), envs.without_default_device():
                # 6. MADDPG's updates (Eqs. 13 and 14), as many as these steps have earned.
                owed = learner.updates_owed()
                for turn in range(int(owed.max())):
                    learner.active.copy_(owed > turn)
                    learn()

            # Write a row of the log at each multiple of --eval-every, and at the end.
            previous_step, step = step, int(learner.steps.min())
            pretraining = bool(learner.pretrain_left > 0)
            finished = step >= learner.total_steps and not pretraining
            if step // args.eval_every > previous_step // args.eval_every or finished:
                with run.timed("evaluating"):
                    row = log_row(learner, world, run, episodes, received) | log_scores(learner, opponents)
                    if learner.imputer is not None:
                        row |= prefixed("charts/", learner.records.errors(truth, received.table, completed))
                    run.log(step, row, "pretrain" if pretraining else "train")
            healthy = learner.losses.view(2, args.num_seeds, -1).isfinite().all((0, 2))

            # 7. After N_pre episodes the agents start afresh, and only the imputer is kept.
            if pretraining:
                learner.pretrain_left.sub_(args.num_envs)
                if learner.pretrain_left <= 0:
                    learner.restart()
                    step = 0
                run.tick(0, healthy, f"pre-training, {learner.pretrain_left} episodes left")
            else:
                run.tick(step, healthy)

        run.save()
        scores, yardsticks = final_scores(learner, world, opponents)
        return run.finish(int((learner.steps + learner.pretrain_steps).sum()), scores, yardsticks)


# That was the paper. What follows scores, checks, saves and loads a run.


# 6. Scores

HELD_OUT_EPISODES = 3_000_000  # an offset to --seed, so that the imputer's error has episodes of its own


def mean_returns(rollouts: Annotated[Tensor, "S E N"], took_part: Annotated[Tensor, "S E N"]) -> Annotated[Tensor, "S N"]:
    """Each agent's mean over the episodes that it took part in, and NaN if there are none."""
    means = rollouts.sum(1) / took_part.sum(1)
    healthy = rollouts.isfinite().all((1, 2))  # a prey that acts NaN is never caught, but 0 is no score for its hunters
    return means.where(healthy[:, None], torch.nan)


def episode_returns(episodes: envs.Episodes, seeds: int) -> tuple[Annotated[Tensor, "S E N"], Annotated[Tensor, "S E N"]]:
    """Each agent's summed reward in each episode, and whether it took part."""
    return episodes.rewards.sum(1).unflatten(0, (seeds, -1)), episodes.acted.any(1).unflatten(0, (seeds, -1))


def one_seed(agents: Agents, k: int) -> Agents:
    """A copy of seed k's agents, on the CPU."""
    args = copy.copy(agents.args)
    args.num_seeds = 1
    with runlog.seeded(0), torch.device("cpu"):
        alone = type(agents)(args, *spaces(agents))
    all_seeds = agents.state_dict()
    for name, tensor in alone.state_dict().items():
        part = all_seeds[name]
        for axis, size in enumerate(tensor.shape):
            if part.shape[axis] > size:  # along this axis, one seed's rows follow another's
                part = part.narrow(axis, k * size, size)
        tensor.copy_(part)
    return alone


def each_seed(agents: Agents) -> list[Agents]:
    """Those copies, once we have seen that they act as the agents do."""
    teams = [one_seed(agents, k) for k in range(agents.args.num_seeds)]
    together = runlog.take_probe(partial(probe_policy, agents))["policy"]  # (N, A, S * 8)
    with torch.device("cpu"):
        apart = [runlog.take_probe(partial(probe_policy, team))["policy"] for team in teams]
    if not torch.allclose(torch.cat(apart, 2), together, atol=1e-3, equal_nan=True):
        raise UserError(
            "A copy of one seed's agents acts otherwise than they do, so it cannot be scored. Keep all that `act` reads "
            "in a stacked.MLP or an nn.Buffer, with one seed's rows after another's."
        )
    return teams


def fixed_policies(args: Args, opponents: list[Agents], k: int) -> list[envs.Policy]:
    """Whom seed k meets in tag: seed k of the `opponents` of --against, or else all of the pool."""
    if opponents:
        predators, prey = one_seed(opponents[0], k), one_seed(opponents[-1], k)
        return [envs.sides(predators.act, prey.act)]
    if args.env_id == "tag" and args.pool:
        return envs.load_pool(args.num_predators)
    return []


def evaluate(
    agents: Agents, opponents: list[Agents], episodes: int, seed: int, with_yardsticks: bool = True
) -> tuple[envs.Scores, envs.Scores]:
    """Each seed's scores without exploration, and the world's yardsticks. All come from the very same episodes."""
    args = agents.args
    teams = each_seed(agents)
    dice = torch.Generator()  # random actions have a stream of their own, or they would shift the later layouts

    def returns(policy: envs.Policy) -> Annotated[Tensor, "1 N"]:
        dice.manual_seed(seed + 1000)
        with runlog.seeded(seed):
            rounds = [episode_returns(play(policy), 1) for _ in range(math.ceil(episodes / at_once))]
        totals, took_part = (torch.cat(part, 1)[:, :episodes] for part in zip(*rounds, strict=True))
        return mean_returns(totals, took_part)

    def random(obs: Tensor) -> Tensor:
        uniform = 2 * torch.rand(1, *agents.action_used.shape, obs.shape[2], generator=dice) - 1
        return teams[0].squash(uniform.clamp(min=-0.9999).atanh())[0]  # tanh undoes atanh

    scores = []
    yardsticks = []
    # On the CPU, since a GPU would draw other episodes from the same seed.
    with torch.device("cpu"), runlog.matmul_precision(fast=False):
        # A few episodes at a time, so that memory stays flat however many are asked for.
        at_once = min(episodes, args.num_envs)
        world, play = make_env(args, at_once)
        if not isinstance(world, envs.Outside):
            at_once = min(episodes, 1000)
            world, play = make_env(args, at_once)

        for k, team in enumerate(teams):
            contest = envs.Contest(returns, team.act, random, fixed_policies(args, opponents, k))
            scores.append(envs.scores(world, contest))
            yardsticks.append(envs.yardsticks(world, contest) if with_yardsticks else {})
    return joined(scores), joined(yardsticks)


def joined(rows: list[envs.Scores]) -> envs.Scores:
    """Each seed's scores -> each score's value for every seed."""
    return {name: torch.cat([row[name] for row in rows]) for name in rows[0]}


def prefixed(prefix: str, scores: envs.Scores) -> envs.Scores:
    return {prefix + name: values for name, values in scores.items()}


def log_row(learner: Learner, world: envs.Team, run: runlog.Run, episodes: envs.Episodes, received: Received) -> envs.Scores:
    """How training is going (docs/runs.md)."""
    S, N = learner.updates.shape
    row = {
        "charts/episodic_return": mean_returns(*episode_returns(episodes, S)).nanmean(1),
        "charts/SPS": (learner.steps + learner.pretrain_steps) * S / run.training_seconds(),
        "charts/updates": learner.agents.critic_adam.count.view(S, N).mean(1),
    }
    usable = learner.link.usable(received.arrived, received.acted, learner.args.update_rule)
    share = usable.reshape(S, -1, N).sum(1) / received.acted.reshape(S, -1, N).sum(1)
    for agent, name in enumerate(world.names):
        row[f"usable_share/{name}"] = share[:, agent]
    row["losses/qf1_loss"], row["losses/actor_loss"] = learner.losses.view(2, S, N).mean(2)
    return row


def log_scores(learner: Learner, opponents: list[Agents]) -> envs.Scores:
    args = learner.args
    if learner.agents.critic_adam.count.max() >= 10:  # by now even an optimiser that skips updates has had a turn
        stacked.require_stepped(learner.agents)
    episodes = math.ceil(args.eval_episodes / 5)
    scores, _ = evaluate(learner.agents, opponents, episodes, envs.LOG_SEED, with_yardsticks=False)
    return prefixed("eval/", scores)


def final_scores(learner: Learner, world: envs.Team, opponents: list[Agents]) -> tuple[envs.Scores, envs.Scores]:
    args = learner.args
    scores, yardsticks = evaluate(learner.agents, opponents, args.eval_episodes, envs.TEST_SEED)

    never_learnt = (learner.agents.critic_adam.count.view(args.num_seeds, -1) == 0).any(0)
    for agent, name in enumerate(world.names):
        never_appears = f"return/{name}" in scores and scores[f"return/{name}"].isnan().all()
        if never_learnt[agent] and not never_appears:
            raise UserError(f"{name} never had a usable step to learn from. Raise --total-timesteps and --resume.")

    if learner.imputer is not None:  # its error on fresh episodes, played with exploration, that it never trained on
        with runlog.seeded(args.seed + HELD_OUT_EPISODES):
            _, play = make_env(args, args.num_seeds * min(args.eval_episodes, 100))
            truth, received = learner.transmit(play(partial(learner.agents.act, explore=True)))
            scores |= learner.records.errors(truth, received.table, learner.impute(received))
    return scores, yardsticks


# 7. Sizes and checks

WITHOUT_NETWORK = ("random", "token", "mean", "interpolate")  # of the imputers


def make_link(args: Args, world: envs.Team) -> envs.Link:
    if isinstance(world, envs.Outside):  # only its episodes can show how long they are, and the link checks each
        return envs.Link.from_flags(args, world.names, episode_length=2)
    return envs.Link.from_flags(args, world.names)


def default_length(link: envs.Link, agents: int) -> int:
    """Steps in which our scenarios level off: 200,000 for two agents, and more for a larger team or a worse link."""
    for_team = min(max(agents / 2, 1), 4)
    share = link.usable_share("masked").min().item()  # the same for every update rule, so that they can be compared
    for_loss = max(share, 1 / 64) ** (-1 / 3)
    return 25_000 * round(8 * for_team * for_loss)


def pretraining_length(args: Args) -> int:
    """The paper's N_pre. Only an imputer with a network can use any."""
    if args.imputer in WITHOUT_NETWORK:
        return 0
    if args.pretrain_episodes is not None:
        return args.pretrain_episodes
    return 4000 if args.imputer == "gain" and args.recipe == "paper" else 0


def replay_capacity(args: Args, world: envs.Team, steps: int, pretrain_episodes: int) -> int:
    """Rows of the replay ring: --buffer-size, or less if the run cannot fill that. An episode has one more than steps."""
    longest = envs.EPISODE_LENGTH
    rows_per_step = 1 + 1 / longest
    if isinstance(world, envs.Outside):
        longest = world.longest_episode
        rows_per_step = 2  # its episodes may be a single step long
    one_rollout = args.num_envs * (longest + 1)
    can_fill = int(max(steps, pretrain_episodes * longest) * rows_per_step) + one_rollout
    asked_for = args.buffer_size + args.buffer_size // envs.EPISODE_LENGTH
    return max(one_rollout, min(asked_for, can_fill))


def default_to_tag_recipe(args: Args) -> None:
    """A new run of tag that names no recipe gets tag's. So does a variant, or it would learn otherwise than its baseline."""
    written = vars(args)["written"]
    is_resumed = args.resume and args.run_dir and runlog.stored_settings(args.run_dir)
    if args.env_id != "tag" or args.recipe != "tuned" or "recipe" in written or is_resumed:
        return
    for name in inspect.get_annotations(TagArgs):  # the flags that TagArgs sets
        is_chosen = name in written or getattr(args, name) != getattr(Args, name)  # by the caller, or by a subclass
        if not is_chosen:
            setattr(args, name, getattr(TagArgs, name))


def check_flags(args: Args) -> None:
    runlog.require_script(args, "ia_marl")
    counts = "num_seeds num_pairs num_predators total_timesteps num_envs imputer_steps hidden_size batch_size buffer_size"
    runlog.require(args, f"{counts} eval_every eval_episodes", "above 0", lambda x: x > 0)
    sizes = "learning_rate actor_learning_rate actor_weight_scale update_every max_grad_norm"
    runlog.require(args, sizes, "above 0", lambda x: x > 0)
    optional = "seed pretrain_episodes window learning_starts exploration_noise logit_penalty weight_decay diversity_weight"
    runlog.require(args, optional, "0 or more", lambda x: x >= 0)
    runlog.require(args, "gamma tau", "between 0 and 1", lambda x: 0 <= x <= 1)
    runlog.require(args, "gain_hiding", "0 or more, and below 1", lambda x: 0 <= x < 1)

    pool = envs.pool_file(args.num_predators)
    if args.env_id == "tag" and args.pool and not args.against and not pool.is_file():
        had_pool = args.resume and args.run_dir and runlog.stored_settings(args.run_dir).get("pool")
        if had_pool or "pool" in vars(args)["written"]:
            envs.load_pool(args.num_predators)  # it says what is missing
        print(f"Note: there is no {pool}, so this run has --no-pool: each side is scored against the other.", file=sys.stderr)
        args.pool = False  # args.json then says so, and plot.py never sets its scores beside those against the pool


def check_learner(learner: Learner, world: envs.Team) -> None:
    """Refuse a run that could not learn, and name the flags that do nothing in it."""
    args = learner.args
    stacked.require_stacked(learner.agents)
    stacked.require_registered(learner)
    for name in stacked.networks(learner).keys() | dict(learner.named_parameters()).keys():
        if not name.startswith(("agents.", "imputer.")):
            raise UserError(f"`{name}` would not start afresh with the other networks. Make it a part of Agents.")

    probe_world(args)  # this plays an episode, so a fault in a new world shows before there is a run folder
    if learner.imputer is not None:
        with runlog.seeded(0):
            gain.check_imputer(make_imputer(args, learner.records.owner), args.num_seeds, learner.records.owner)

    share = learner.share.min().item()
    if share <= 0:
        raise UserError("On this link no step is usable for some agent. Lose fewer records, or raise --burst-length.")
    first_update = max(args.learning_starts, 1) / share
    if first_update > learner.total_steps:
        raise UserError(
            f"--total-timesteps {learner.total_steps} is too few for a single update: {share:.2%} of steps are usable, so the "
            f"first comes after {math.ceil(first_update):,} steps. Raise it, lower --learning-starts, or lose fewer records."
        )

    idle = {}
    for name, of_world in ("num_pairs", envs.SpeakerListener), ("num_predators", envs.Tag), ("env_kwargs", envs.Outside):
        if not isinstance(world, of_world):
            idle[name] = f"--env-id {args.env_id} has no such option"
    if args.env_id != "tag":
        idle["pool"] = "it is for tag"
    if all(world.discrete):
        idle |= dict.fromkeys(("exploration_noise", "diversity_weight"), "every action is discrete")
    if args.imputer != "gain":
        idle["gain_hiding"] = f"the imputer is {args.imputer}"
    if args.imputer in WITHOUT_NETWORK:
        idle |= dict.fromkeys(("pretrain_episodes", "window", "imputer_steps"), f"--imputer {args.imputer} has no network")
    imputer_flags = ("imputer", "pretrain_episodes", "window", "imputer_steps", "gain_hiding")
    if args.update_rule == "drop":
        idle |= dict.fromkeys(imputer_flags, "--update-rule drop imputes nothing")
    if not learner.link.lossy:
        idle |= dict.fromkeys((*imputer_flags, "burst_length", "lose", "update_rule"), "no records are lost")
    runlog.name_idle_flags(args, idle)


# 8. Saving and loading. `saved` is a checkpoint, as runlog.load_checkpoint returns it.


def probe_policy(agents: Agents) -> runlog.Probe:
    """What the actors answer to fixed observations. A checkpoint stores it, so that other code cannot pass for its own."""
    S = agents.args.num_seeds
    obs = envs.fixed_numbers(*agents.obs_used.shape, 8) * agents.obs_used[..., None]  # (N, O, 8)
    logits = agents.logits(agents.actor, obs.expand(S, -1, -1, -1), frozen=True)  # a saturated tanh could hide a change
    return {"actor": logits, "policy": agents.act(obs.repeat(1, 1, S))}


def probe_critic(agents: Agents) -> runlog.Probe:
    """The same for the critics. They matter only to a run that is resumed."""
    S = agents.args.num_seeds
    N, O = agents.obs_used.shape
    obs = envs.fixed_numbers(S, N, N, O, 8)
    actions = envs.fixed_numbers(S, N, N, agents.action_used.shape[1], 8)
    return {"critic": agents.q(agents.critic, obs, actions, frozen=True)}


def probe_world(args: Args) -> runlog.Probe:
    return envs.probe(partial(make_env, args))


def open_run(learner: Learner, opponents: list[Agents]) -> runlog.Run:
    """The run's folder. Under --resume, this also puts the learner back as it was."""
    args = learner.args

    def state() -> dict[str, Any]:
        return {"learner": learner.state_dict(), "spaces": spaces(learner.agents), "opponents": list(map(packed, opponents))}

    def probe() -> runlog.Probe:
        return probe_policy(learner.agents) | probe_critic(learner.agents) | probe_world(args)

    def load(state: dict[str, Any]) -> None:
        stored = state["learner"]
        capacity = len(stored["replay.rows"]) - 1
        if capacity > learner.replay.capacity:  # format 1 allowed some outside worlds longer episodes than they state
            N, O = learner.agents.obs_used.shape
            learner.replay = Replay(args.num_seeds, capacity, N, O, learner.agents.action_used.shape[1])
        ours = learner.state_dict()
        for name in ours.keys() | stored.keys():
            # An extended run has a longer replay ring than it saved. Every other tensor must fit exactly.
            first_axis = 1 if name in ("replay.rows", "replay.usable", "replay.queue") else 0
            if name not in ours or name not in stored or ours[name].shape[first_axis:] != stored[name].shape[first_axis:]:
                raise runlog.other_code(str(args.run_dir), f"the two differ in `{name}`")
            place = ours[name][: len(stored[name])] if first_axis else ours[name]
            place.copy_(stored[name])

    return runlog.Run("ia_marl", args, state, probe, load)


def spaces(agents: Agents) -> list[Any]:
    return [agents.obs_sizes, agents.action_sizes, agents.discrete]


def packed(agents: Agents) -> dict[str, Any]:
    """As much of a checkpoint as `load_agents` reads. A run keeps its opponents so, and needs their folders only once."""
    tensors = {f"agents.{name}": tensor for name, tensor in agents.state_dict().items() if "_adam." not in name}
    state = {"learner": tensors, "spaces": spaces(agents)}
    return {
        "format_version": runlog.FORMAT_VERSION,
        "script": "ia_marl",
        "args": {name: value for name, value in vars(agents.args).items() if name != "written"},
        "state": state,
    }


def load_agents(run_dir: str, saved: dict[str, Any] | None = None) -> Agents:
    """A run's actors and critics. They are refused if this code makes them act otherwise than they did."""
    saved = saved or runlog.load_checkpoint(run_dir)
    if saved["script"] != "ia_marl":
        raise UserError(f"{run_dir} is a run of {saved['script']}.py, but one of ia_marl.py is needed here.")
    settings = runlog.migrate(saved["args"], saved["script"], saved["format_version"], Path(run_dir))
    args = Args(**{name: value for name, value in settings.items() if hasattr(Args, name)})
    vars(args).update(settings)  # a variant may have more flags
    with runlog.seeded(0):
        agents = Agents(args, *saved["state"]["spaces"])
    for name, tensor in agents.state_dict().items():
        stored = saved["state"]["learner"].get(f"agents.{name}")
        if stored is not None and stored.shape == tensor.shape:
            tensor.copy_(stored)
        elif name.startswith(
            ("actor.", "target_actor.", "moments.")
        ):  # any other network shows in the probe, if it helps to act
            raise runlog.other_code(run_dir, f"the two differ in `{name}`")
    runlog.check_probe(saved, partial(probe_policy, agents), run_dir)
    return agents


def load_opponents(args: Args) -> list[Agents]:
    """The fixed predators and the fixed prey of --against. Seed k of ours meets seed k of theirs."""
    if args.against and (args.env_id != "tag" or len(args.against) > 2):
        raise UserError("--against takes one or two run folders, and is for --env-id tag.")
    opponents = []
    for run_dir in args.against:
        saved = runlog.load_checkpoint(run_dir)
        theirs = load_agents(run_dir, saved)
        if runlog.progress(saved) < saved["args"]["total_timesteps"]:
            raise UserError(f"The opponents in {run_dir} have not finished training. Finish that run with --resume.")
        if saved["diverged"]:
            raise UserError(f"Seeds {saved['diverged']} of the opponents in {run_dir} diverged. Train others.")
        for name in "env_id", "num_predators", "num_seeds":
            if getattr(theirs.args, name) != getattr(args, name):
                setting = f"{runlog.flag(name)} {getattr(theirs.args, name)}"
                raise UserError(f"The opponents in {run_dir} have {setting}; use the same on both sides.")
        opponents.append(theirs)
    return opponents


def own_opponents(run_dir: str, saved: dict[str, Any]) -> list[Agents]:
    """The opponents that a stored run was scored against."""
    if "opponents" in saved["state"]:
        return [load_agents(run_dir, opponent) for opponent in saved["state"]["opponents"]]

    # Format 1 stored only their paths, as typed in some working folder. Try each above the run, then this one.
    against = saved["args"]["against"]
    for folder in *Path(run_dir).expanduser().resolve().parents, Path.cwd():
        paths = [folder / Path(path).expanduser() for path in against]
        if all(path.exists() for path in paths):
            if paths:
                where = " and ".join(map(str, paths))
                print(f"Note: {run_dir} stored only its opponents' paths. We take what is now in {where}.", file=sys.stderr)
            world = {name: saved["args"][name] for name in ("env_id", "num_predators", "num_seeds")}
            return load_opponents(Args(against=tuple(map(str, paths)), **world))
    raise UserError(f"The opponents of {run_dir} are gone: {' '.join(against)}. Put them back, or give play.py --against.")


def find_opponents(args: Args) -> list[Agents]:
    """Those of --against. A resumed run goes on with the ones that it had."""
    if args.against and args.resume and args.run_dir and (Path(args.run_dir).expanduser() / "checkpoint.pt").exists():
        return own_opponents(args.run_dir, runlog.load_checkpoint(args.run_dir))
    return load_opponents(args)


def main() -> None:
    recipe = runlog.peek("recipe") or ""
    runlog.cli(train, RECIPES.get(recipe, Args))


if __name__ == "__main__":
    main()
