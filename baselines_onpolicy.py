"""The on-policy baselines of InforMARL (docs/baselines.md). RMAPPO is informarl.py --information global --gru.

    gpg   graph convolutions between agents, trained by REINFORCE (Khan et al., 2019)              GPG, Reinforce
    emp   attention over all entities, then over all agents, trained by PPO (Agarwal et al., 2019)   EMP

Shapes: T steps, E episodes, N agents, K entities, C channels.
"""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import torch
from torch import Tensor, nn

import baselines_shared as shared
import envs
import informarl
import runlog
from sensing import View


@dataclass
class Args(informarl.Args):
    """Train GPG or EMP on InforMARL's tasks, with its features, training reward and evaluation."""

    algo: Literal["gpg", "emp"] = "gpg"
    """the method; --algo NAME --help shows its flags and defaults"""
    static_graph: bool = False
    """keep the links of an episode's first step, in place of linking anew on each"""


METHODS: dict[str, tuple[dict[str, Any], str]] = {  # each one's defaults, and the flags that it has no use for
    "gpg": (
        {"num_envs": 8, "num_minibatches": 1},
        f"{shared.PPO_FLAGS} gru layer_norm time_limit_ends",
    ),
    "emp": ({"information": "global", "update_epochs": 2}, "static_graph"),
}


def flags(algo: str, recipe: str = "tuned") -> Any:
    """The class of a method's settings: `train(flags("emp")(num_agents=7))`."""
    defaults, unused = METHODS[algo]
    return shared.schema(Args, recipe, defaults | {"algo": algo}, f"{unused} {shared.LOSS_FLAGS}")


class GPG(nn.Module):
    """Two graph filters, h_i <- tanh(W0 h_i + W1 sum_j h_j + b), and five logits.

    W0 is the self-link. Without it an agent would hear of its own goal only as an echo from a neighbour.
    """

    def __init__(self, args: Args, example: View) -> None:
        super().__init__()
        self.args, self.width = args, shared.width(args, example)
        sizes = self.width, args.hidden_size
        self.own = nn.ModuleList(nn.Linear(size, args.hidden_size) for size in sizes)
        self.others = nn.ModuleList(nn.Linear(size, args.hidden_size, bias=False) for size in sizes)
        self.head = nn.Linear(args.hidden_size, len(envs.MOVES))
        for layer in *self.others, self.head:  # it starts with a uniform policy, and deaf to what it cannot yet interpret
            nn.init.orthogonal_(layer.get_parameter("weight"), 0.01)

    def forward(self, view: View, memory: Tensor | None = None) -> tuple[Annotated[Tensor, "T E N 5"], Tensor | None]:
        """All that it remembers is the static graph."""
        linked = shared.links(view)
        linked = (linked | linked.mT).float()  # (T, E, N, N), in both directions
        if self.args.static_graph:
            linked = memory = linked[:1] if memory is None else memory
        h = shared.padded(view, self.width)
        for own, others in zip(self.own, self.others, strict=True):
            h = (own(h) + linked @ others(h)).tanh()
        return self.head(h), memory


def reinforce_loss(actor: Any, sent: informarl.Rollout) -> tuple[Tensor, Tensor]:
    """-log pi(a_t) G_t, less the entropy bonus. Also returns the entropy."""
    args, (view, actions, rewards) = actor.args, sent
    if args.reward == "team":
        rewards = rewards.sum(2, keepdim=True)
    no_critic = torch.zeros(len(rewards) + 1, 1, 1, 1)  # with V = 0 and lambda = 1, an advantage is the return G_t
    returns = informarl.gae(rewards, no_critic, torch.ones_like(rewards), args.gamma, 1.0)
    # The baseline is the mean over episodes at the same step: G_t shrinks as time runs out, whatever the agent does.
    returns = returns - returns.mean((1, 2), keepdim=True)
    log_probs = informarl.log_policy(actor, View(*(x[..., :-1, :, :, :] for x in view)))
    entropy = -(log_probs.exp() * log_probs).sum(0).mean()
    gain = (log_probs.gather(0, actions[None])[0] * returns / (returns.std() + 1e-5)).mean()
    return -gain - args.ent_coef * entropy, entropy


class Reinforce(informarl.Learner):
    """One gradient step on each rollout, and no critic."""

    logged = "losses/policy_loss", "losses/entropy"

    def learn(self, sent: informarl.Rollout) -> None:
        loss, entropy = reinforce_loss(self.actor, sent)
        self.descend(loss)
        self.moments.learn(sent.rewards.reshape(1, -1, 1))  # the loop reads from this that there was data
        self.stats[:2] = torch.stack([loss, entropy]).detach()


class EMP(nn.Module):
    """Each agent attends to every entity once, then to every other agent three times with the same weights."""

    def __init__(self, args: Args, own_size: int, node_size: int) -> None:
        super().__init__()
        self.own, self.entity = nn.Linear(own_size, args.hidden_size), nn.Linear(node_size, args.hidden_size)
        self.look, self.talk = informarl.Attention(args.hidden_size, 1), informarl.Attention(args.hidden_size, 1)

    def forward(self, view: View) -> Annotated[Tensor, "T E N C"]:
        nodes, distance, sensed, _ = (x.flatten(1, -2) for x in view[1:])  # (K, T * E * N, ...)
        h = self.look(self.own(view.own.flatten(0, -2)).relu(), self.entity(nodes).relu(), distance, sensed).relu_()
        h = h.view(-1, *view.own.shape[-3:-1], h.shape[-1])
        others = ~torch.eye(h.shape[2], dtype=torch.bool).expand(*h.shape[:3], -1)
        for _ in range(3):
            h = shared.listen(self.talk, h, others)
        return h.view(*view.own.shape[:-1], -1)


def network(args: Args, example: View, critic: bool) -> nn.Module:
    if args.algo == "emp":
        return informarl.Network(args, example, critic, EMP)
    return nn.Identity() if critic else GPG(args, example)


def train(args: Args) -> dict[str, Any]:
    shared.check(args)
    if args.algo == "gpg":
        runlog.require(args, "num_envs", "2 or more, as each episode is judged against the others", lambda x: x > 1)
    learner = Reinforce if args.algo == "gpg" else informarl.Learner
    return informarl.train(args, partial(learner, network=network), "baselines_onpolicy")


if __name__ == "__main__":
    shared.cli(train, flags, list(METHODS))
