"""The on-policy baselines of InforMARL (docs/baselines.md). RMAPPO is informarl.py --information global --gru.

    gpg   graph convolutions between agents, trained by REINFORCE (Khan et al., 2019)                GPG, Reinforce
    emp   attention over all entities, then over all agents, trained by PPO (Agarwal et al., 2019)   EMP

A baseline is a network and a loss. Sensing, rollouts, evaluation, the loop and the run folder are informarl.py's own,
so no method can gain or lose by them. baselines_offpolicy.py borrows the first two sections of this file.

Shapes: T steps, E episodes, N agents, K entities, A actions, C channels.
"""

import dataclasses
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

import envs
import informarl
import runlog
import sensing
from informarl import Received
from sensing import View, World

# ---------------------------------------------------------------------------------------------------------------------
# Flags. Each method has InforMARL's, with defaults of its own, and without those that it has no use for.

# --recipe sets the problem that a baseline is given. How it learns stays its own affair.
FROM_RECIPE = "recipe features reward time_limit_ends gamma total_timesteps max_neighbours".split()
FROM_RECIPE += ["collision_weight", "progress_weight", "centring", "lookahead", "num_agents", "num_steps"]
NEVER_USED = ["env_kwargs", "information", "neighbourhood_size", "num_layers", "num_heads", "graph_width", "cuda_graphs"]
RANGE_FLAGS = ["radius", "max_neighbours", "max_places"]
PPO_FLAGS = ["update_epochs", "num_minibatches", "gae_lambda", "clip_coef", "clip_vloss"]
LOSS_FLAGS = [field.name for field in dataclasses.fields(envs.LossArgs)] + ["imputer", "gain_hiding"]


class Method(NamedTuple):
    defaults: dict[str, object]
    unused: list[str]


@dataclasses.dataclass
class Args(informarl.Args):
    """Train GPG or EMP on InforMARL's tasks, with its features, training reward and evaluation."""

    algo: Literal["gpg", "emp"] = "gpg"
    """the method; --algo NAME --help shows its flags and defaults"""
    static_graph: bool = False
    """keep the links of an episode's first step, in place of linking anew on each"""


METHODS = {
    "gpg": Method(
        # "Head for the goal along x" pays at once. With a smaller entropy bonus, GPG soon tries no other move.
        defaults={"num_envs": 8, "num_minibatches": 1, "ent_coef": 0.1},
        unused=[*PPO_FLAGS, *LOSS_FLAGS, "gru", "layer_norm", "time_limit_ends"],
    ),
    "emp": Method(
        defaults={"information": "global", "update_epochs": 2},
        unused=[*RANGE_FLAGS, *LOSS_FLAGS, "static_graph"],
    ),
}


def flags(algo: str, recipe: str = "tuned") -> type[Args]:
    """The class of a method's settings: `train(flags("emp")(num_agents=7))`."""
    return method_flags(Args, algo, recipe, METHODS[algo])


def method_flags[Flags: informarl.Args](base: type[Flags], algo: str, recipe: str, method: Method) -> type[Flags]:
    """The dataclass `base` with one method's defaults. The flags that it has no use for are hidden from the parser."""
    defaults = {name: getattr(informarl.RECIPES[recipe], name) for name in FROM_RECIPE}
    defaults |= {"algo": algo, "imputer": "none"}
    defaults |= method.defaults
    hidden = NEVER_USED + method.unused

    fields = []
    for field in dataclasses.fields(base):
        kind: object = field.type
        if field.name in hidden:
            kind = Annotated[field.type, tyro.conf.Suppress]
        fields.append((field.name, kind, defaults.get(field.name, field.default)))
    return dataclasses.make_dataclass("Args", fields, bases=(base,), namespace={"__doc__": base.__doc__, "hidden": hidden})


def check_method(args: informarl.Args, algo: str) -> None:
    """A call from Python could set a hidden flag, or name one method and carry another's defaults."""
    hidden = getattr(args, "hidden", None)
    if hidden is None or runlog.given(args, "algo"):
        raise runlog.UserError(f"For this method's defaults, build its settings with flags({algo!r})(...).")
    if args.env_id not in envs.TASKS:
        raise runlog.UserError(f"--env-id must be one of {', '.join(envs.TASKS)}. Only informarl.py takes other worlds.")
    for name in hidden:
        if runlog.given(args, name):
            raise runlog.UserError(f"{algo} has no {runlog.flag(name)}. Leave it out.")


def peek_method(methods: dict[str, Method]) -> tuple[str, str]:
    """--algo and --recipe are read first, as they set the other flags' defaults. The parser names a misspelt one."""
    algo = runlog.peek("algo")
    if algo not in methods:
        algo = next(iter(methods))
    recipe = runlog.peek("recipe")
    if recipe not in informarl.RECIPES:
        recipe = "tuned"
    return algo, recipe


# ---------------------------------------------------------------------------------------------------------------------
# Inputs, and messages between agents


def input_width(args: informarl.Args, example: View) -> int:
    """Of an agent's input when it senses as many entities and places as it may."""
    slots = args.max_neighbours + (args.max_places if sensing.chooses_place(args) else 0)
    return example.own.shape[-1] + slots * example.nodes.shape[-1]


def padded(view: View, width: int) -> Annotated[Tensor, "T E N width"]:
    """All that an InforMARL agent senses, laid end to end. The zeros let one network serve worlds of any size."""
    inputs = view.flat()
    missing = width - inputs.shape[-1]
    return F.pad(inputs, (0, missing)) if missing > 0 else inputs


def links(view: View) -> Annotated[Tensor, "T E N N"]:
    """Entry (i, j) is true if agent i senses agent j. These are the edges between agents of InforMARL's own graph."""
    N = view.own.shape[-2]
    from_agent_j = view.sender == torch.arange(N, device=view.own.device)  # (K, T, E, N, N)
    return (from_agent_j & view.sensed).any(0)


def listen(layer: nn.Module, h: Annotated[Tensor, "T E N C"], heard: Annotated[Tensor, "T E N N"]) -> Tensor:
    """One round of attention between agents: h_i <- ReLU(W1 h_i + sum_j alpha_ij W2 h_j), over the j that i hears."""
    senders = h.movedim(2, 0).unsqueeze(3).expand(-1, *h.shape)  # every receiver is offered every sender
    senders = senders.flatten(1, 3)  # (N, M, C), where M = T * E * N
    receivers = h.flatten(0, 2)  # (M, C)
    mask = heard.movedim(3, 0).flatten(1)[..., None]  # (N, M, 1)
    no_distance = h.new_zeros(mask.shape)
    return layer(receivers, senders, no_distance, mask).relu_().view(h.shape)


# ---------------------------------------------------------------------------------------------------------------------
# GPG


class GPG(nn.Module):
    """Two graph filters, h_i <- tanh(W0 h_i + W1 sum_j h_j + b), and a logit for each action.

    W0 is the self-link. Without it an agent would hear of its own goal only as an echo from a neighbour.
    """

    def __init__(self, args: Args, world: World) -> None:
        super().__init__()
        self.static_graph = args.static_graph
        self.width = input_width(args, world.observe())
        sizes = self.width, args.hidden_size
        self.own = nn.ModuleList(nn.Linear(size, args.hidden_size) for size in sizes)  # W0 and b
        self.others = nn.ModuleList(nn.Linear(size, args.hidden_size, bias=False) for size in sizes)  # W1
        self.head = nn.Linear(args.hidden_size, world.num_actions)
        for layer in *self.others, self.head:  # it starts with a uniform policy, and deaf to what it cannot yet interpret
            nn.init.orthogonal_(layer.get_parameter("weight"), 0.01)

    def forward(self, view: View, memory: Tensor | None = None) -> tuple[Annotated[Tensor, "T E N A"], Tensor | None]:
        """All that it remembers is the static graph."""
        linked = links(view)
        linked = (linked | linked.mT).float()  # (T, E, N, N), in both directions
        if self.static_graph:
            if memory is None:
                memory = linked[:1]
            linked = memory

        h = padded(view, self.width)
        for own, others in zip(self.own, self.others, strict=True):
            h = (own(h) + linked @ others(h)).tanh()
        return self.head(h), memory


def reinforce_loss(args: informarl.Args, actor: nn.Module, received: Received) -> tuple[Tensor, Tensor]:
    """-log pi(a_t) G_t, less the entropy bonus. Also returns the entropy."""
    rewards = received.rewards
    if args.reward == "team":
        rewards = rewards.sum(2, keepdim=True)

    # With V = 0 and lambda = 1, an advantage is the return G_t.
    no_critic = rewards.new_zeros(len(rewards) + 1, 1, 1, 1)
    returns = informarl.gae(rewards, no_critic, torch.ones_like(rewards), args.gamma, lam=1.0)
    # The baseline is the mean over episodes at the same step: G_t shrinks as time runs out, whatever the agent does.
    returns = returns - returns.mean((1, 2), keepdim=True)

    log_probs = informarl.log_policy(actor, received.view.without_last_step())
    entropy = informarl.entropy_of(log_probs).mean()
    taken = informarl.of_actions(log_probs, received.actions)
    objective = (taken * returns / (returns.std() + 1e-5)).mean()
    return -objective - args.ent_coef * entropy, entropy


class Reinforce(informarl.Learner):
    """One gradient step on each rollout, and no critic."""

    logged = "losses/policy_loss", "losses/entropy"

    @staticmethod
    def make_network(args: Args, world: World, critic: bool) -> nn.Module:
        return nn.Identity() if critic else GPG(args, world)

    def learn(self, received: Received) -> None:
        loss, entropy = reinforce_loss(self.args, self.actor, received)
        self.descend(loss)
        self.moments.learn(received.rewards.reshape(1, -1, 1))  # the loop reads from this that there was data
        self.record("losses/policy_loss", loss)
        self.record("losses/entropy", entropy)


# ---------------------------------------------------------------------------------------------------------------------
# EMP


class EMP(nn.Module):
    """Each agent attends to every entity once, then to every other agent three times with the same weights."""

    def __init__(self, args: Args, own_size: int, node_size: int) -> None:
        super().__init__()
        self.own = nn.Linear(own_size, args.hidden_size)
        self.entity = nn.Linear(node_size, args.hidden_size)
        self.look = informarl.FoldedAttention(args.hidden_size, heads=1)
        self.talk = informarl.FoldedAttention(args.hidden_size, heads=1)

    def forward(self, view: View) -> Annotated[Tensor, "T E N C"]:
        *leading, E, N, _ = view.own.shape
        agents = self.own(view.own.flatten(0, -2)).relu()  # (M, C), where M = T * E * N
        entities = self.entity(view.nodes.flatten(1, -2)).relu()  # (K, M, C)
        h = self.look(agents, entities, view.distance.flatten(1, -2), view.sensed.flatten(1, -2)).relu_()

        h = h.view(-1, E, N, h.shape[-1])
        others = ~torch.eye(N, dtype=torch.bool, device=h.device).expand(len(h), E, N, N)
        for _ in range(3):
            h = listen(self.talk, h, others)
        return h.view(*leading, E, N, -1)


class EMPLearner(informarl.Learner):
    """InforMARL's PPO, with EMP in place of its graph."""

    @staticmethod
    def make_network(args: Args, world: World, critic: bool) -> nn.Module:
        return informarl.Network(args, world, critic, graph=EMP)


LEARNERS: dict[str, type[informarl.Learner]] = {"gpg": Reinforce, "emp": EMPLearner}


@runlog.entry_point
def train(args: Args) -> dict[str, Any]:
    check_method(args, args.algo)
    if args.algo == "gpg":
        runlog.require(args, "num_envs", "2 or more, as each episode is judged against the others", lambda x: x > 1)
    return informarl.training_loop(args, LEARNERS[args.algo], "baselines_onpolicy")


def load_actors(saved: dict[str, Any], run_dir: str) -> tuple[informarl.Args, list[nn.Module]]:
    algo = saved["args"]["algo"]
    return informarl.load_actors(saved, run_dir, flags(algo, saved["args"]["recipe"]), LEARNERS[algo])


def main() -> None:
    algo, recipe = peek_method(METHODS)
    runlog.cli(train, flags(algo, recipe))


if __name__ == "__main__":
    main()
