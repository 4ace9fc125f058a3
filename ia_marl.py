"""IA-MARL: MADDPG that keeps learning when agents' records (o, a, r) are lost on the way to the learner.

    rollout -> lose records | impute (gain.py) -> mask -> replay -> update
                            ^ the wall: to its right a lost value is NaN, and only the imputer makes it a number

    Eq. 13  L = E[(Q_i(o, a) - y)^2],  y = r_i + gamma Q'_i(o', mu'(o'))    critic_loss
    Eq. 14  climb Q_i(o, a) with a_i = mu_i(o_i)                            actor_loss
    Eq. 15  D_i = the steps with m_{i,t} m_{i,t+1} = 1                      envs.Link.usable, Replay
    Eq. 16  |D_i| shrinks by (1 - p)^2, and so does the rate of updates     updates_due

Shapes: S seeds, E episodes, T steps, N agents, B samples; O and A are the largest observation and action.
Each agent of each seed has an actor and a critic of its own. All S * N are rows of one batched matmul (stacked.py).
"""

import json
import math
from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor, nn

import envs
import gain
import runlog
import stacked


@dataclass
class Args(runlog.RunArgs):
    """Train MADDPG on records that are lost at random, filling the holes with GAIN (the IA-MARL paper)."""

    env_id: str = "speaker_listener"
    """speaker_listener, tag, or any module with a PettingZoo parallel_env(), such as mpe2.simple_spread_v4"""
    num_pairs: int = 1
    """speaker-listener pairs"""
    num_predators: int = 3
    """predators in tag"""
    env_kwargs: str = "{}"
    """options for a module's parallel_env(), as a JSON object"""
    total_timesteps: int = 600_000
    """joint environment steps per seed, pre-training not counted"""
    num_envs: int = 20
    """episodes that each seed plays side by side between rounds of updates"""

    p_missing: float = 0.0
    """the probability that an agent's record of a step is lost"""
    p_missing_per_agent: tuple[float, ...] = ()
    """one probability for each agent, in place of --p-missing"""
    burst_length: float | None = None
    """lose records in bursts of this mean length (default: independently)"""
    lose: Literal["record", "observation", "action", "reward"] = "record"
    """the part of a record that gets lost"""
    imputer: Literal["gain", "random", "token", "mean", "interpolate", "residual"] = "gain"
    """what fills the holes"""
    update_rule: Literal["masked", "all", "drop"] = "masked"
    """learn from steps where the agent's own data arrived (Eq. 15), from all, or from complete ones (Eq. 17)"""
    pretrain_episodes: int | None = None
    """episodes that train the imputer before the agents start afresh (default: 4000 for gain, else 0)"""
    window: int = 1
    """steps on each side of a hole that gain and residual see"""
    imputer_steps: int = 1
    """gradient steps of the imputer on each five new episodes"""

    critic: Literal["central", "local"] = "central"
    """central sees every agent (MADDPG), local only its own (DDPG)"""
    learning_rate: float = 0.003
    """Adam's step size (the paper: 0.01)"""
    exploration_noise: float = 1.0
    """standard deviation of the Gaussian noise on continuous actions, which lie in [-1, 1]"""
    hidden_size: int = 64
    """width of the two hidden layers"""
    gamma: float = 0.95
    """the discount factor"""
    tau: float = 0.01
    """how far a target network moves towards its network on each update"""
    max_grad_norm: float = 0.5
    """each network's gradient is clipped to this length"""
    logit_penalty: float = 1e-3
    """weight of the squared actor output before tanh, which keeps tanh from saturating"""
    buffer_size: int = 1_000_000
    """steps that the replay buffer holds"""
    batch_size: int = 1024
    """samples in each agent's update"""
    update_every: float | None = None
    """environment steps between updates (default: 100 / the usable share of steps)"""
    learning_starts: int = 1024
    """the first update comes after this many steps / the usable share"""

    against: tuple[str, ...] = ()
    """tag: score against the fixed agents of this run; given two runs, the first's predators and the second's prey"""
    eval_every: int = 25_000
    """steps between rows of the log, each with an evaluation on a fifth of --eval-episodes"""
    eval_episodes: int = 500
    """fresh episodes per seed in the final evaluation"""


def make_env(args: Args, batch: int) -> tuple[Any, Any]:
    """`batch` worlds, and the function that plays one episode in each of them under a given policy."""
    if args.env_id in ("speaker_listener", "tag"):
        env = envs.Tag(batch, args.num_predators) if args.env_id == "tag" else envs.SpeakerListener(batch, args.num_pairs)
        return env, partial(envs.play, env)
    import zoo

    try:
        options = json.loads(args.env_kwargs)
    except ValueError:
        options = None
    if not isinstance(options, dict):
        raise ValueError(f"""--env-kwargs takes a JSON object, such as '{{"N": 4}}', not {args.env_kwargs}.""")
    bridge = zoo.Bridge(args.env_id, options, batch)
    return bridge, bridge.play


def make_imputer(args: Args, groups: Annotated[Tensor, "C"]) -> Any:
    """A module with `learn` and `fill` (gain.py). `groups` says which agent each column belongs to."""
    if args.imputer == "gain":
        return gain.GAIN(args.num_seeds, groups, args.window, args.imputer_steps)
    import imputers

    return imputers.make(args.imputer, args.num_seeds, groups, args.window, args.imputer_steps)


def pretraining_length(args: Args) -> int:
    """The paper's N_pre. Only an imputer with a network can use any."""
    if args.pretrain_episodes is None:
        return 4000 * (args.imputer == "gain")
    return args.pretrain_episodes * (args.imputer in ("gain", "residual"))


def padding_mask(sizes: list[int]) -> Annotated[Tensor, "N largest"]:
    return torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]


class Agents(nn.Module):
    """Every actor and critic, with its target and its optimiser."""

    def __init__(self, args: Args, obs_sizes: list[int], action_sizes: list[int], discrete: list[bool]) -> None:
        super().__init__()
        self.args = args
        self.spaces: list[Any] = [obs_sizes, action_sizes, discrete]
        S, N, hidden = args.num_seeds, len(obs_sizes), [args.hidden_size] * 2
        self.obs_used, self.action_used = padding_mask(obs_sizes), padding_mask(action_sizes)
        self.discrete = torch.tensor(discrete)[:, None, None] if any(discrete) else None
        self.is_self = torch.eye(N, dtype=torch.bool)[:, :, None, None]
        seen = torch.cat([self.obs_used, self.action_used], 1)  # (N, O + A): the real inputs of each critic
        if args.critic == "central":
            seen = torch.cat([self.obs_used.flatten(), self.action_used.flatten()]).expand(N, -1)
        actor = partial(stacked.MLP, S * N, [max(obs_sizes), *hidden, max(action_sizes)], self.obs_used.repeat(S, 1))
        critic = partial(stacked.MLP, S * N, [seen.shape[1], *hidden, 1], seen.repeat(S, 1))
        self.actor, self.target_actor, self.critic, self.target_critic = actor(), actor(), critic(), critic()
        self.actor_adam = stacked.Adam(self.actor, args.learning_rate, args.max_grad_norm)
        self.critic_adam = stacked.Adam(self.critic, args.learning_rate, args.max_grad_norm)
        # Other people's observations come on any scale, so they are standardised. Ours are near 1 and stay as they are.
        self.moments = stacked.Moments(S, N * max(obs_sizes)) if args.env_id not in ("speaker_listener", "tag") else None
        self.restart()

    def restart(self) -> None:
        """Forget everything, in place: a captured CUDA graph goes on pointing at this memory."""
        for buffer in self.buffers():
            buffer.zero_()
        for net, target in (self.actor, self.target_actor), (self.critic, self.target_critic):
            net.reset()
            target.flat.copy_(net.flat)

    def standardise(self, obs: Annotated[Tensor, "S ... N O B"]) -> Tensor:
        if self.moments is None:
            return obs
        mean, deviation = (x.view(len(obs), *[1] * (obs.ndim - 4), *obs.shape[-3:-1], 1) for x in self.moments())
        return ((obs - mean) / deviation).clamp(-10, 10)

    def squash(self, logits: Annotated[Tensor, "S N A B"], sample: bool = False) -> Annotated[Tensor, "S N A B"]:
        """tanh for a Box. For a Discrete, a one-hot: the likeliest, or a Gumbel sample with the softmax's gradient."""
        used = self.action_used[..., None]
        actions = logits.tanh()
        if self.discrete is not None:
            gumbel = -torch.empty_like(logits).exponential_().clamp_(min=1e-20).log() if sample else 0
            soft = (logits + gumbel).masked_fill(~used, -torch.inf).softmax(2)
            hard = torch.zeros_like(soft).scatter_(2, soft.max(2, keepdim=True).indices, 1)
            actions = torch.where(self.discrete, hard + (soft - soft.detach()), actions)
        return actions * used

    def mu(self, net: stacked.MLP, obs: Annotated[Tensor, "S N O B"], sample: bool = False) -> Annotated[Tensor, "S N A B"]:
        return self.squash(net(obs.flatten(0, 1), frozen=True).unflatten(0, obs.shape[:2]), sample)

    def act(self, obs: Annotated[Tensor, "N O S*E"], explore: bool = False) -> Annotated[Tensor, "N A S*E"]:
        """The policy as a simulator calls it. Agent i sees o_i alone."""
        obs = self.standardise(obs.unflatten(2, (self.args.num_seeds, -1)).permute(2, 0, 1, 3))
        actions = self.mu(self.actor, obs, sample=explore)
        if explore:
            noisy = self.action_used[..., None] if self.discrete is None else self.action_used[..., None] & ~self.discrete
            actions = actions.addcmul_(torch.randn_like(actions), noisy, value=self.args.exploration_noise).clamp_(-1, 1)
        return actions.permute(1, 2, 0, 3).flatten(2)

    def q(self, net: stacked.MLP, obs: Tensor, actions: Tensor, frozen: bool) -> Annotated[Tensor, "S*N B"]:
        """Q_i on agent i's own batch. obs and actions are (S, N learners, N agents, features, B)."""
        parts = [x.flatten(2, 3) if self.args.critic == "central" else own(x) for x in (obs, actions)]
        return net(torch.cat(parts, 2).flatten(0, 1), frozen).squeeze(1)


class Batch(NamedTuple):
    """One batch per learner. The second axis says whose batch it is, and the third whose data."""

    obs: Annotated[Tensor, "S N N O B"]
    actions: Annotated[Tensor, "S N N A B"]
    rewards: Annotated[Tensor, "S N N 1 B"]
    next_obs: Annotated[Tensor, "S N N O B"]
    next_live: Annotated[Tensor, "S N N 1 B"]


def own(x: Annotated[Tensor, "S N N F B"]) -> Annotated[Tensor, "S N F B"]:
    """Each learner's own data within its own batch."""
    return x.diagonal(dim1=1, dim2=2).movedim(-1, 1)


class Replay(nn.Module):
    """A ring of completed rows, each stored once, and for every agent a queue of the rows in its D_i (Eq. 15)."""

    def __init__(self, seeds: int, capacity: int, agents: int, obs_size: int, action_size: int) -> None:
        super().__init__()
        self.capacity, self.widths = capacity, [agents * obs_size, agents * action_size, agents, agents]
        # Slot 0 is a bin for whatever is not kept, so that a write has the same shape however much was lost.
        self.rows = nn.Buffer(torch.zeros(1 + capacity, seeds, sum(self.widths)))  # (o, a, r, live) of all agents
        self.usable = nn.Buffer(torch.zeros(1 + capacity, seeds, agents, dtype=torch.bool))
        self.queue = nn.Buffer(torch.zeros(1 + capacity, seeds, agents, dtype=torch.int32))
        self.written = nn.Buffer(torch.zeros(seeds, dtype=torch.long))  # these three only ever count up
        self.head = nn.Buffer(torch.zeros(seeds, agents, dtype=torch.long))
        self.tail = nn.Buffer(torch.zeros(seeds, agents, dtype=torch.long))

    def add(
        self, rows: Annotated[Tensor, "L S width"], keep: Annotated[Tensor, "L S"], usable: Annotated[Tensor, "L S N"]
    ) -> None:
        slots = (1 + (self.written + keep.cumsum(0) - 1) % self.capacity) * keep
        seed = torch.arange(len(self.written))
        self.tail.add_(self.usable[slots, seed].sum(0))  # the rows being overwritten are the oldest in every queue
        self.rows[slots, seed], self.usable[slots, seed] = rows, usable
        places = (1 + (self.head + usable.cumsum(0) - 1) % self.capacity) * usable
        self.queue.scatter_(0, places, slots[..., None].expand_as(places).int())
        self.rows[0].zero_()  # an agent with no data yet samples the bin, and sits the update out
        self.queue[0].zero_()
        self.written.add_(keep.sum(0))
        self.head.add_(usable.sum(0))

    def sample(self, batch_size: int) -> Batch:
        """Every agent draws a full batch from its own D_i. Masking one shared batch would be another algorithm."""
        S, N = self.head.shape
        size = self.head - self.tail
        draws = self.tail + (torch.rand(batch_size, S, N, dtype=torch.float64) * size).long()
        slots = self.queue.gather(0, (1 + draws % self.capacity) * (size > 0)).permute(1, 2, 0)  # (S, N, B)
        # The next row is in the same episode, because an episode's last row is nobody's usable step.
        both = torch.stack([slots, 1 + slots % self.capacity]) * S + torch.arange(S)[:, None, None]
        rows = self.rows.flatten(0, 1).index_select(0, both.flatten()).view(2, S, N, batch_size, -1).mT.contiguous()
        obs, actions, rewards, live = (x.unflatten(3, (N, -1)) for x in rows.split(self.widths, 3))
        return Batch(obs[0], actions[0], rewards[0], obs[1], live[1])


def critic_loss(agents: Agents, batch: Batch) -> Annotated[Tensor, "S*N"]:
    """Eq. 13. The next actions come from the target actors, given the completed next observations."""
    if agents.args.critic == "central":  # actor j answers for its observation in every learner's batch
        next_actions = agents.mu(agents.target_actor, batch.next_obs.movedim(1, 3).flatten(3), sample=True)
        next_actions = next_actions.unflatten(3, (batch.obs.shape[1], -1)).movedim(3, 1)
    else:
        next_actions = agents.mu(agents.target_actor, own(batch.next_obs), sample=True)[:, :, None]
    next_q = agents.q(agents.target_critic, batch.next_obs, next_actions * batch.next_live, frozen=True)
    y = own(batch.rewards).flatten(0, 2) + agents.args.gamma * own(batch.next_live).flatten(0, 2) * next_q
    return (agents.q(agents.critic, batch.obs, batch.actions, frozen=False) - y).square().mean(1)


def actor_loss(agents: Agents, batch: Batch) -> Annotated[Tensor, "S*N"]:
    """Eq. 14. Agent i's action is made anew, by the online actor as in Eq. 4; the others' are the completed, stored ones."""
    logits = agents.actor(own(batch.obs).flatten(0, 1)).unflatten(0, batch.obs.shape[:2])  # (S, N, A, B)
    actions = torch.where(agents.is_self, agents.squash(logits, sample=True)[:, :, None], batch.actions)
    penalty = (logits.square().mean(3) * agents.action_used).sum(2) / agents.action_used.sum(1)
    return agents.args.logit_penalty * penalty.flatten() - agents.q(agents.critic, batch.obs, actions, frozen=True).mean(1)


def update(agents: Agents, batch: Batch, active: Annotated[Tensor, "S*N"]) -> Annotated[Tensor, "2 S*N"]:
    """One step for every critic, actor and target whose `active` is 1. Returns the critics' and the actors' losses."""
    batch = batch._replace(obs=agents.standardise(batch.obs), next_obs=agents.standardise(batch.next_obs))
    losses = []
    for loss_of, adam in (critic_loss, agents.critic_adam), (actor_loss, agents.actor_adam):
        losses.append(loss_of(agents, batch))
        adam.step(losses[-1], active)
    for net, target in (agents.actor, agents.target_actor), (agents.critic, agents.target_critic):
        target.flat.lerp_(net.flat, agents.args.tau * active[:, None])
    return torch.stack(losses).detach()


def updates_due(args: Args, steps: Annotated[Tensor, "S"], share: Annotated[Tensor, "N"]) -> Annotated[Tensor, "S N"]:
    """Updates owed after `steps` in all: one at 1024 / share, then one every 100 / share. No remainder is ever dropped."""
    period = args.update_every or 100 / share
    return (((steps[:, None] - args.learning_starts / share) / period).floor() + 1).clamp(min=0)


class Learner(nn.Module):
    """All that a run learns and remembers, so that its state_dict is the checkpoint. Its methods are the loop's stages."""

    def __init__(self, args: Args, env: Any) -> None:
        super().__init__()
        S, N, O, A = args.num_seeds, len(env.names), max(env.obs_sizes), max(env.action_sizes)
        self.args, self.link = args, envs.Link.from_flags(args, N)
        self.share = self.link.usable_share(args.update_rule)
        imputing = self.link.lossy and args.update_rule != "drop"
        self.pretrain_episodes = pretraining_length(args) * imputing
        # Allocate only what the run can fill. An episode takes one more row than it has steps.
        longest = getattr(env, "longest_episode", envs.EPISODE_LENGTH)
        rollout, rows_per_step = args.num_envs * (longest + 1), 2 if hasattr(env, "longest_episode") else 1 + 1 / longest
        steps = max(args.total_timesteps, self.pretrain_episodes * longest)
        capacity = max(
            rollout, min(args.buffer_size + args.buffer_size // envs.EPISODE_LENGTH, int(steps * rows_per_step) + rollout)
        )
        width, hidden = N * (O + A + 2), args.hidden_size
        floats = capacity * (width + 2 * N) + N * (
            10 * hidden * (width + 2 * hidden) + args.batch_size * (8 * width + (2 * N + 8) * hidden)
        )
        span = (2 * args.window + 1) * imputing  # the imputer's windows, and its networks
        floats += 4 * (args.eval_episodes * 26 + 2 * rollout) * width + span * width * (8 * rollout + 2048 + span * N)
        runlog.require_memory(4 * S * floats, "Lower --num-seeds, --num-envs, --buffer-size or the number of agents.")
        self.agents = Agents(args, env.obs_sizes, env.action_sizes, env.discrete)
        self.replay = Replay(S, capacity, N, O, A)

        # A row is every observation, then every action, then every reward. The imputer gets it without the padding.
        used = torch.cat([self.agents.obs_used.flatten(), self.agents.action_used.flatten(), torch.ones(N, dtype=torch.bool)])
        self.columns = used.nonzero().flatten()
        self.owner = torch.cat([torch.arange(N).repeat_interleave(n) for n in (O, A, 1)])[used]  # (C,) whose column
        self.field = torch.arange(3).repeat_interleave(torch.tensor([N * O, N * A, N]))[used]  # (C,) 0 o, 1 a, 2 r
        self.at_risk = torch.tensor([self.link.loses(part) for part in ("observation", "action", "reward")])[self.field]
        self.imputer: Any = make_imputer(args, self.owner) if imputing else None

        self.pretrain_left = nn.Buffer(torch.tensor(self.pretrain_episodes))
        self.pretrain_steps = nn.Buffer(torch.zeros(S, dtype=torch.long))
        self.steps = nn.Buffer(torch.zeros(S, dtype=torch.long))
        self.updates = nn.Buffer(torch.zeros(S, N, dtype=torch.float64))
        self.losses = nn.Buffer(torch.zeros(2, S * N))
        self.active = torch.zeros(S * N)

    def transmit(self, episodes: envs.Episodes) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The wall. Returns the true table, which only the error metric may read; the table as it arrives, with NaN
        for all that was lost; which of its cells exist, each (S, E, T + 1, C); and the mask m, (S * E, T + 1, N)."""
        acted = episodes.acted
        truth = torch.cat([episodes.obs.flatten(2), episodes.actions.flatten(2), episodes.rewards], 2)[..., self.columns]
        exists = acted[..., self.owner] | (acted.roll(1, 1)[..., self.owner] & (self.field == 0))
        arrived = self.link.arrivals(acted)
        table = truth.masked_fill(~arrived[..., self.owner] & self.at_risk & exists, torch.nan)
        truth, table, exists = (x.unflatten(0, (self.args.num_seeds, -1)) for x in (truth, table, exists))
        return truth, table, exists, arrived

    def store(self, table: Tensor, exists: Tensor, arrived: Tensor, acted: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
        """Impute, mask and remember. Returns the completed table, and the usable steps, (S, E * (T + 1), N)."""
        # Without an imputer, a row with a hole is in nobody's data set, and its zeros are never read.
        completed = table.nan_to_num() if self.imputer is None else self.imputer.fill(table, exists)
        S, width = self.args.num_seeds, sum(self.replay.widths[:3])
        usable = self.link.usable(arrived, acted, self.args.update_rule).reshape(S, -1, acted.shape[2])
        rows = torch.zeros(*usable.shape[:2], width).index_copy_(2, self.columns, completed.flatten(1, 2))
        # Where episodes vary in length, one seed spends its budget before another. From then on it takes in nothing.
        going = ((self.steps < self.args.total_timesteps) | (self.pretrain_left > 0))[:, None, None]
        if self.agents.moments is not None:  # from observations that arrived, and no others
            seen = torch.full_like(rows, torch.nan).index_copy_(2, self.columns, table.where(exists, torch.nan).flatten(1, 2))
            self.agents.moments.learn(seen[..., : self.replay.widths[0]].where(going, torch.nan))
        rows = torch.cat([rows, live.reshape(usable.shape)], 2)
        self.replay.add(rows.transpose(0, 1), (exists.any(3) & going).flatten(1).T, (usable & going).transpose(0, 1))
        self.steps.add_(acted.any(2).reshape(S, -1).sum(1) * going.flatten())
        return completed, usable

    def learn(self) -> None:
        losses = update(self.agents, self.replay.sample(self.args.batch_size), self.active)
        self.losses.copy_(losses.where(self.active > 0, self.losses))

    def restart(self) -> None:
        """Pre-training is over. Actors, critics, targets, Adam's moments and replay start afresh; the imputer stays."""
        self.agents.restart()
        self.pretrain_steps.copy_(self.steps)
        for buffer in *self.replay.buffers(), self.steps, self.updates, self.losses:
            buffer.zero_()


def load_agents(run_dir: str, saved: dict[str, Any] | None = None) -> Agents:
    saved = saved or runlog.load_checkpoint(run_dir)
    if saved["script"] != "ia_marl":
        raise runlog.UserError(f"{run_dir} is a run of {saved['script']}.py, but one of ia_marl.py is needed here.")
    args = Args(**{name: value for name, value in saved["args"].items() if hasattr(Args, name)})  # a variant may have more
    with runlog.seeded(0):
        agents = Agents(args, *saved["state"]["spaces"])
    tensors = saved["state"]["learner"]
    agents.load_state_dict({name: tensors["agents." + name] for name in agents.state_dict()})
    return agents


def load_opponents(args: Args) -> list[Agents]:
    """The fixed predators and the fixed prey of --against. Seed k of ours meets seed k of theirs."""
    if args.against and (args.env_id != "tag" or len(args.against) > 2):
        raise runlog.UserError("--against takes one or two run folders, and is for --env-id tag.")
    opponents = []
    for run_dir in args.against:
        saved = runlog.load_checkpoint(run_dir)
        opponents.append(theirs := load_agents(run_dir, saved))
        if runlog.progress(saved) < theirs.args.total_timesteps:
            raise runlog.UserError(f"The opponents in {run_dir} have not finished training. Finish that run with --resume.")
        for name in "env_id", "num_predators", "num_seeds":
            if (value := getattr(theirs.args, name)) != getattr(args, name):
                raise runlog.UserError(
                    f"The opponents in {run_dir} have {runlog.flag(name)} {value}; use the same on both sides."
                )
    return opponents


def evaluate(agents: Agents, opponents: list[Agents], episodes: int, seed: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Returns per agent and episode, without exploration, and the yardsticks on the very same episodes. Each is (S,)."""
    args = agents.args
    env, play = make_env(args, args.num_seeds * episodes)

    def returns(policy: envs.Policy) -> Annotated[Tensor, "S N"]:
        with runlog.seeded(seed):
            means = play(policy).rewards.sum(1).unflatten(0, (args.num_seeds, -1)).mean(1)
        return means.where(means.isfinite().all(1, keepdim=True), torch.nan)  # a NaN prey is never caught, but 0 is no score

    def random(obs: Tensor) -> Tensor:
        draws = 2 * torch.rand(1, *agents.action_used.shape, obs.shape[2]) - 1  # uniform once squashed
        return agents.squash(draws.clamp(min=-0.9999).atanh())[0]

    def chase(predators: envs.Policy, prey: envs.Policy) -> Annotated[Tensor, "S N"]:
        return returns(lambda obs: torch.cat([predators(obs)[:-1], prey(obs)[-1:]]))

    ours, by_chance = returns(agents.act), returns(random)
    scores, yardsticks = {}, {"random_actions": by_chance.mean(1)}
    if args.env_id == "speaker_listener":
        yardsticks["listener_ignoring_messages"] = returns(lambda _: env.script(told=False)).mean(1)
        yardsticks["listener_told_the_goal"] = returns(lambda _: env.script(told=True)).mean(1)
    if args.env_id == "tag":
        yardsticks = {"random_predators_vs_random_prey": by_chance[:, 0]}
        if opponents:  # both sides learn, so self-play cannot tell a better predator from a worse prey
            ours = torch.cat([chase(agents.act, opponents[-1].act)[:, :-1], chase(opponents[0].act, agents.act)[:, -1:]], 1)
            yardsticks["random_predators_vs_fixed_prey"] = chase(random, opponents[-1].act)[:, 0]
        scores = {"predator_return": ours[:, 0], "prey_return": ours[:, -1]}
        scores["predator_return_vs_random_prey"] = chase(agents.act, random)[:, 0]
    return {"return": ours.mean(1)} | scores, yardsticks


def imputation_errors(learner: Learner, truth: Tensor, table: Tensor, completed: Tensor) -> dict[str, Tensor]:
    """RMSE over the lost cells, in the environment's own units: over all of them, and field by field."""
    squared, lost = (completed - truth).square().sum((1, 2)), table.isnan().sum((1, 2))  # (S, C)
    fields = {"": learner.at_risk} | {
        f"_{name}": learner.field == k for k, name in enumerate(("observation", "action", "reward"))
    }
    return {f"imputation_rmse{name}": ((squared * of).sum(1) / (lost * of).sum(1)).sqrt() for name, of in fields.items()}


def check(args: Args) -> None:
    counts = "num_seeds num_pairs num_predators total_timesteps num_envs imputer_steps hidden_size batch_size buffer_size"
    runlog.require(
        args, counts + " eval_every eval_episodes learning_rate update_every max_grad_norm", "above 0", lambda x: x > 0
    )
    runlog.require(
        args, "seed pretrain_episodes window learning_starts exploration_noise logit_penalty", "0 or more", lambda x: x >= 0
    )
    runlog.require(args, "gamma tau", "between 0 and 1", lambda x: 0 <= x <= 1)
    runlog.require_memory(max(args.num_pairs, args.num_predators) ** 3, "Lower the number of agents.")  # critics grow as N^3
    external = args.env_id not in ("speaker_listener", "tag")
    for name, applies in (
        ("num_pairs", args.env_id == "speaker_listener"),
        ("num_predators", args.env_id == "tag"),
        ("env_kwargs", external),
    ):
        if not applies and runlog.given(args, name):
            raise runlog.UserError(f"{runlog.flag(name)} does not apply to --env-id {args.env_id}. Leave it out.")


def train(args: Args) -> dict[str, Any]:
    """The paper's Algorithm 2: play, lose, train the imputer, impute, update; and start afresh after pre-training."""
    check(args)
    torch.manual_seed(args.seed)
    S = args.num_seeds
    with runlog.checking_input():
        env, play = make_env(args, S * args.num_envs)
        learner, opponents = Learner(args, env), load_opponents(args)
    agents, replay, imputer = learner.agents, learner.replay, learner.imputer
    if learner.share.min() <= 0:
        raise runlog.UserError("At this rate of loss no step is usable. Lower --p-missing or raise --burst-length.")
    if (first_update := max(args.learning_starts, 1) / learner.share.min().item()) > args.total_timesteps:
        raise runlog.UserError(
            f"--total-timesteps {args.total_timesteps} is too few for a single update: {learner.share.min():.2%} of steps are "
            f"usable, so the first comes after {math.ceil(first_update):,} steps. Raise it, or lose fewer records."
        )

    now: dict[str, Any] = {}  # each stage leaves its results here for the next

    def sample() -> None:
        now["episodes"] = play(partial(agents.act, explore=True))
        now["truth"], now["table"], now["exists"], now["arrived"] = learner.transmit(now["episodes"])

    def impute() -> None:
        episodes = now["episodes"]  # who was in play is known to the learner, whatever was lost
        now["completed"], now["usable"] = learner.store(
            now["table"], now["exists"], now["arrived"], episodes.acted, episodes.live
        )

    def train_imputer() -> None:
        if imputer is not None:
            imputer.learn(now["table"], now["exists"])

    graphs = args.cuda_graphs and torch.get_default_device().type == "cuda"
    fixed_shapes = args.env_id in ("speaker_listener", "tag")
    stages = {"sampling": sample, "imputer_training": train_imputer, "imputing": impute}
    for name, stage in stages.items():
        stages[name] = stacked.capture(stage, graphs and fixed_shapes and (imputer is not None or stage is not train_imputer))
    learn = stacked.capture(learner.learn, graphs)

    def metrics() -> dict[str, Tensor]:
        episodes, steps = now["episodes"], learner.steps + learner.pretrain_steps
        acted = episodes.acted.reshape(now["usable"].shape).sum(1)
        row = {"charts/episodic_return": episodes.rewards.sum(1).reshape(S, -1).mean(1)}
        row["charts/SPS"] = steps * S / sum(run.seconds[part] for part in (*stages, "learning"))
        row["charts/updates"] = agents.critic_adam.count.view(S, -1).mean(1)
        row |= {f"usable_share/{name}": now["usable"][..., i].sum(1) / acted[:, i] for i, name in enumerate(env.names)}
        row["losses/qf1_loss"], row["losses/actor_loss"] = learner.losses.view(2, S, -1).mean(2)
        if imputer is not None:
            row |= {
                f"charts/{k}": x for k, x in imputation_errors(learner, now["truth"], now["table"], now["completed"]).items()
            }
        scores, _ = evaluate(agents, opponents, math.ceil(args.eval_episodes / 5), args.seed + 1_000_000)
        return row | {f"eval/{name}": x for name, x in scores.items()}

    with runlog.Run("ia_marl", args, lambda: {"learner": learner.state_dict(), "spaces": agents.spaces}) as run:
        if run.restored is not None:
            for name, tensor in learner.state_dict().items():  # an extended run has a longer replay ring than it saved
                tensor[tuple(map(slice, run.restored["learner"][name].shape))] = run.restored["learner"][name]
            run.restored = None
        while (pretraining := bool(learner.pretrain_left > 0)) or learner.steps.min() < args.total_timesteps:
            before = int(learner.steps.min())
            for name, stage in stages.items():
                with run.timed(name):
                    stage()
            with run.timed("learning"):
                owed = updates_due(args, learner.steps, learner.share) - learner.updates  # (S, N)
                learner.updates.add_(owed)
                owed *= replay.head > replay.tail  # an agent with an empty D_i lets its turn pass
                for k in range(int(owed.max())):
                    learner.active.copy_(owed.flatten() > k)
                    learn()
            step = int(learner.steps.min())
            finite = learner.losses.view(2, S, -1).isfinite().all((0, 2))
            if step // args.eval_every > before // args.eval_every or (step >= args.total_timesteps and not pretraining):
                with run.timed("evaluating"):
                    run.log(step, metrics(), "pretrain" if pretraining else "train")
            if pretraining:
                learner.pretrain_left.sub_(args.num_envs)
                if learner.pretrain_left <= 0:
                    learner.restart()
            run.tick(0 if pretraining else step, finite, f"pre-training, {learner.pretrain_left} episodes left" * pretraining)

        run.save()
        if (agents.critic_adam.count == 0).any():
            raise runlog.UserError("An agent never had a usable step to learn from. Raise --total-timesteps and --resume.")
        scores, yardsticks = evaluate(agents, opponents, args.eval_episodes, args.seed + 2_000_000)
        if imputer is not None:
            scores |= held_out_errors(learner, args.eval_episodes, args.seed + 3_000_000)
        return run.finish(int((learner.steps + learner.pretrain_steps).sum()), scores, yardsticks)


def held_out_errors(learner: Learner, episodes: int, seed: int) -> dict[str, Tensor]:
    """The imputer's error on fresh episodes, played with exploration, that it has never been trained on."""
    with runlog.seeded(seed):
        _, play = make_env(learner.args, learner.args.num_seeds * min(episodes, 100))
        truth, table, exists, _ = learner.transmit(play(partial(learner.agents.act, explore=True)))
        return imputation_errors(learner, truth, table, learner.imputer.fill(table, exists))


def main() -> None:
    runlog.cli(train, Args)


if __name__ == "__main__":
    main()
