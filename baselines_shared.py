"""What the baselines of InforMARL have in common beyond informarl.py: their flags, and messages between agents.

A baseline is a network and a loss. Sensing, rollouts, evaluation, the loop and the run folder are informarl.py's own,
so no method can gain or lose by them. Shapes: T steps, E episodes, N agents, C channels.
"""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import tyro
from torch import Tensor, nn

import informarl
import runlog
import sensing
from sensing import View

# --recipe sets the problem that a baseline is given. How it learns stays its own affair.
FROM_RECIPE = "recipe features reward collision_weight centring time_limit_ends gamma total_timesteps max_neighbours".split()
PPO_FLAGS = "update_epochs num_minibatches gae_lambda clip_coef clip_vloss"
LOSS_FLAGS = "p_missing p_missing_per_agent burst_length lose imputer update_rule"


def schema(base: type, recipe: str, defaults: dict[str, Any], unused: str) -> Any:
    """The dataclass `base` with one method's defaults, and without the flags that would do nothing to it."""
    defaults = {name: getattr(informarl.RECIPES[recipe], name) for name in FROM_RECIPE} | {"imputer": "none"} | defaults
    hidden = f"{unused} information neighbourhood_size num_layers num_heads graph_width cuda_graphs".split()
    hidden += ["radius", "max_neighbours"] * (defaults.get("information") == "global")
    fields = [
        (f.name, Annotated[f.type, tyro.conf.Suppress] if f.name in hidden else f.type, defaults.get(f.name, f.default))
        for f in dataclasses.fields(base)
    ]
    return dataclasses.make_dataclass("Args", fields, bases=(base,), namespace={"__doc__": base.__doc__, "hidden": hidden})


def cli(train: Callable[[Any], Any], flags: Callable[[str, str], type], algos: list[str]) -> None:
    """--algo and --recipe are read first, as they set the other flags' defaults. A misspelt one is left for tyro to name."""
    algo, recipe = runlog.peek("algo"), runlog.peek("recipe")
    runlog.cli(train, flags(algo if algo in algos else algos[0], "paper" if recipe == "paper" else "tuned"))


def check(args: Any) -> None:
    if args.algo != type(args).algo or not hasattr(args, "hidden"):
        raise runlog.UserError(f"For this method's defaults, build its settings with flags({args.algo!r})(...).")
    if idle := [name for name in args.hidden if runlog.given(args, name)]:
        raise runlog.UserError(f"{args.algo} has no {runlog.flag(idle[0])}. Leave it out.")


def width(args: Any, example: View) -> int:
    """Of an agent's input when it senses --max-neighbours entities."""
    return example.own.shape[-1] + args.max_neighbours * example.nodes.shape[-1]


def padded(view: View, size: int) -> Annotated[Tensor, "T E N size"]:
    """All that an InforMARL agent senses, laid end to end. The zeros let one network serve worlds of any size."""
    inputs = sensing.flat(view)
    return F.pad(inputs, (0, size - inputs.shape[-1])) if inputs.shape[-1] < size else inputs


def links(view: View) -> Annotated[Tensor, "T E N N"]:
    """Entry (i, j) is true if agent i senses agent j. These are the edges between agents of InforMARL's own graph."""
    return ((view.sender == torch.arange(view.own.shape[-2])) & view.sensed).any(0)


def listen(layer: nn.Module, h: Annotated[Tensor, "T E N C"], heard: Annotated[Tensor, "T E N N"]) -> Tensor:
    """One round of informarl.Attention between agents: h_i <- ReLU(W1 h_i + sum_j alpha_ij W2 h_j), over those heard."""
    senders = h.movedim(2, 0).unsqueeze(3).expand(-1, *h.shape).flatten(1, 3)  # (N senders, T * E * N receivers, C)
    mask = heard.movedim(3, 0).flatten(1)[..., None]
    return layer(h.flatten(0, 2), senders, torch.zeros(mask.shape), mask).relu_().view(h.shape)
