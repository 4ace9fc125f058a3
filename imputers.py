"""Every other way to fill a hole, behind GAIN's interface: `learn(x, exists)` and `fill(x, exists)` (see gain.py).

    random       U(least, greatest) of the column       the IA-MARL paper's Section 5.3
    token        -1                                     its Appendix B
    mean         the column's mean
    interpolate  a straight line in time between the two ends of the gap
    residual     that line plus a network's correction, learnt by hiding records that did arrive

`python imputers.py` compares them with GAIN (docs/imputers.md).
Shapes: S seeds, E episodes, T steps, C columns, G groups (columns that are lost together), W window steps, B examples.
"""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gain
import stacked

NAMES = ("gain", "random", "token", "mean", "interpolate", "residual")


def gap_ends(x: Annotated[Tensor, "... T"], arrived: Tensor) -> tuple[Annotated[Tensor, "2 ... T"], Tensor]:
    """The nearest arrived value strictly before each step and strictly after it, and its distance: 0 and inf if none."""
    time = torch.arange(x.shape[-1], dtype=x.dtype)
    # "After" is "before" in reversed time. The shift by one step keeps a cell from being its own end.
    x, arrived = (F.pad(torch.stack([part, part.flip(-1)]), (1, 0))[..., :-1] for part in (x.where(arrived, 0), arrived))
    latest, index = (time - 1).where(arrived, -torch.inf).cummax(-1)
    ends, distances = (torch.stack([part[0], part[1].flip(-1)]) for part in (x.gather(-1, index), time - latest))
    return ends, distances


def line(ends: Annotated[Tensor, "2 ..."], distances: Tensor) -> Tensor:
    """Weighting each end by 1 / distance is linear interpolation. A single end is held, and none gives 0."""
    before, after = distances.reciprocal()
    return (before * ends[0] + after * ends[1]) / (before + after).clamp(min=1e-9)


class Simple(nn.Module):
    """random, token, mean and interpolate. All that they learn is each column's range or mean."""

    def __init__(self, name: str, seeds: int, columns: int) -> None:
        super().__init__()
        self.name, self.ranges, self.moments = name, gain.Ranges(seeds, columns), stacked.Moments(seeds, columns)

    def learn(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> None:
        if self.name == "random":
            self.ranges.learn(x, exists)
        elif self.name != "token":
            self.moments.learn(x.where(exists, torch.nan).flatten(1, 2))

    def fill(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> Annotated[Tensor, "S E T C"]:
        if self.name == "token":
            return x.masked_fill(x.isnan(), -1)
        if self.name == "random":
            low, width = self.ranges()
            return torch.where(x.isnan(), low + width * torch.rand_like(x), x)
        guess = self.moments()[0][:, None]
        if self.name == "interpolate":  # about the mean, which a column lost for a whole episode then gets
            guess = guess + line(*gap_ends((x - guess).mT, (exists & ~x.isnan()).mT)).mT
        return torch.where(x.isnan(), guess, x)


class View(NamedTuple):
    """What is known around each of B steps, in standard deviations from each column's mean."""

    values: Annotated[Tensor, "S W C B"]  # the window, with 0 for whatever did not arrive
    arrived: Annotated[Tensor, "S W C B"]
    ends: Annotated[Tensor, "2 S C B"]
    distances: Annotated[Tensor, "2 S C B"]


class Residual(nn.Module):
    """x_bar = line + miss * f(view), where `miss` is the line's usual error in that column and f is one network per seed.

    GAIN is scored only on values that it was shown. Here f is scored only on values that were hidden from it.
    """

    def __init__(
        self, seeds: int, groups: Annotated[Tensor, "C"], window: int = 1, steps: int = 1, hidden: int = 96, batch: int = 128
    ) -> None:
        super().__init__()
        self.groups, self.window, self.steps, self.batch = groups, window, steps, batch
        member = F.one_hot(groups).T.float()
        self.member = member / member.sum(1, keepdim=True).clamp(min=1)  # (G, C): averages each group's columns
        (G, C), W = member.shape, 2 * window + 1
        self.moments = stacked.Moments(seeds, C)
        self.misses = nn.Buffer(torch.zeros(2, seeds, C, 1))  # the line's summed squared error, and the count
        self.at_risk = nn.Buffer(torch.zeros(seeds, C, 1, dtype=torch.bool))  # the columns that have ever had a hole
        sizes = [(W + 4) * C + (W + 2) * G, C + hidden, C]
        self.net, self.average = stacked.MLP(seeds, sizes), stacked.MLP(seeds, sizes)
        for part in self.net.constants:  # all that reaches the output starts at zero, so untrained it is the plain line
            part[:, :C] = 0
        self.average.flat.copy_(self.net.flat)
        self.adam = stacked.Adam(self.net, 0.04 / math.sqrt(sizes[0]))  # Adam's noise in a unit grows with its inputs

    def view(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> View:
        """The view from all B = E * T steps. No NaN gets past this door."""
        mean, deviation = (part[:, None] for part in self.moments())
        arrived = exists & ~x.isnan()
        z = ((x - mean) / deviation).where(arrived, 0)
        window = (gain.windows(part, self.window).unflatten(1, (-1, x.shape[3])) for part in (z, arrived.float()))
        gaps = gap_ends(z.movedim(3, 1).contiguous(), arrived.movedim(3, 1).contiguous())
        return View(*window, *(part.flatten(3) for part in gaps))

    def inputs(self, view: View) -> tuple[Annotated[Tensor, "S F B"], Annotated[Tensor, "S C B"], Annotated[Tensor, "S C 1"]]:
        """The network's inputs, the line, and the unit of the network's outputs."""
        miss = (self.misses[0] / self.misses[1].clamp(min=1e-9)).sqrt() + 0.02
        guess, rise = line(view.ends, view.distances), view.ends[1] - view.ends[0]
        # Where a record did arrive, the line's error on it tells of the line's error on the other agents' records.
        surprise = view.arrived[:, self.window] * (view.values[:, self.window] - guess) / miss
        slope = rise / (view.distances[0] + view.distances[1]) / miss
        flags = self.member @ torch.cat([view.arrived, view.distances.reciprocal().transpose(0, 1)], 1)  # (S, W + 2, G, B)
        # There are few flags among many values, and they decide what each value means, so they are made louder.
        return (
            torch.cat([view.values.flatten(1, 2), guess, surprise, rise, slope, 4 * flags.flatten(1, 2) - 2], 1),
            guess,
            miss,
        )

    @staticmethod
    def correction(params: list[Tensor], inputs: Annotated[Tensor, "S F B"]) -> Annotated[Tensor, "S C B"]:
        """f: a linear map, plus one layer in which each unit gates its mirror image.

        The right correction is mostly linear in the values, by a map that depends on which of them arrived.
        That is a product, which a gate has and ReLUs must piece together.
        """
        w1, b1, w2, b2 = params
        h = torch.baddbmm(b1, w1, inputs)  # (S, C + hidden, B)
        return h[:, : b2.shape[1]] + torch.baddbmm(b2, w2, h * h.flip(1).sigmoid())

    def hide(self, view: View, steps: int, count: int) -> tuple[View, Annotated[Tensor, "S C B"], Annotated[Tensor, "S C B"]]:
        """Draw `count` records that arrived. Returns the view as if each alone were lost, its values, and its cells."""
        values, arrived = view.values[:, self.window], view.arrived[:, self.window] > 0
        S, C, rows = values.shape
        tally = (self.member @ (arrived & self.at_risk).float() > 0).flatten(1).cumsum(1)  # (S, G * E * T)
        draws = (torch.rand(S, count) * tally[:, -1:]).long()
        record = torch.searchsorted(tally, draws, right=True)[:, None]  # (S, 1, B); of no group if nothing arrived
        row = record % rows

        def at(x: Tensor, index: Tensor) -> Tensor:
            return x.gather(-1, index.expand(*x.shape[:-1], count))

        hidden = (record // rows == self.groups[:, None]) & self.at_risk
        # Under independent loss that is a fair sample of the holes. In bursts real gaps are longer, so half of the
        # examples also lose the gap, if any, that the next episode has at this step. `wider` is its steps on each side.
        other, time = (row + steps) % rows, row % steps
        borrow = hidden & ~at(arrived, other) & (torch.rand(S, 1, count) < 0.5)
        wider = (at(view.distances, other) - 1).minimum(torch.stack([time, steps - 1 - time])) * borrow  # (2, S, C, B)
        edges = torch.stack([row - wider[0].long(), row + wider[1].long()])
        offset = torch.arange(-self.window, self.window + 1)[:, None, None]
        shown = ~(hidden[:, None] & (offset >= -wider[0, :, None]) & (offset <= wider[1, :, None]))  # (S, W, C, B)
        near, near_arrived = (at(part, row[:, None]) * shown for part in (view.values, view.arrived))
        blinded = View(near, near_arrived, at(view.ends, edges), at(view.distances, edges) + wider)
        return blinded, at(values, row), hidden & at(arrived, row)

    def learn(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> None:
        """`steps` gradient steps for each five episodes, up to 160 episodes: more cost time and add little."""
        self.moments.learn(x.where(exists, torch.nan).flatten(1, 2))
        self.at_risk.logical_or_((exists & x.isnan()).any((1, 2))[..., None])
        view, updates = self.view(x, exists), self.steps * min(math.ceil(x.shape[1] / 5), 32)
        values, arrived = view.values[:, self.window], view.arrived[:, self.window]
        errors = arrived * (values - line(view.ends, view.distances)).square()
        self.misses.mul_(0.99).add_(torch.stack([errors, arrived]).sum(3, keepdim=True))
        view, values, hidden = self.hide(view, x.shape[2], updates * self.batch)
        inputs, guess, miss = self.inputs(view)
        parts = inputs, (values - guess) / miss, hidden.float()
        for batch, target, scored in zip(*(part.split(self.batch, 2) for part in parts), strict=True):
            loss = F.smooth_l1_loss(self.correction(self.net.params, batch), target, reduction="none")
            self.adam.step((loss * scored).sum(1).mean(1))
        # fill uses the weights averaged over the last tenth of training, at most 50 calls, which removes Adam's noise.
        self.average.flat.lerp_(self.net.flat, (10 * updates / self.adam.count).clamp(0.02, 1))

    def fill(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> Annotated[Tensor, "S E T C"]:
        inputs, guess, miss = self.inputs(self.view(x, exists))
        mean, deviation = self.moments()
        proposal = mean + deviation * (guess + miss * self.correction(self.average.constants, inputs)).mT
        return torch.where(x.isnan(), proposal.reshape(x.shape), x)


def make(name: str, seeds: int, groups: Annotated[Tensor, "C"], window: int = 1, steps: int = 1) -> Any:
    """The imputer that --imputer names. `window` and `steps` matter only to gain and residual."""
    if name not in NAMES:
        raise ValueError(f"There is no imputer called {name!r}. Choose one of {', '.join(NAMES)}.")
    if name in ("gain", "residual"):
        return (gain.GAIN if name == "gain" else Residual)(seeds, groups, window, steps)
    return Simple(name, seeds, len(groups))


# The rest is the comparison. Training needs none of it, nor any of the modules that it imports.


@dataclass
class Args:
    """Train every imputer on the same lossy episodes, and print its error on episodes that it has not seen."""

    env_id: tuple[Literal["speaker_listener", "tag"], ...] = ("speaker_listener", "tag")
    """scenarios, played by a script"""
    run_dir: str | None = None
    """a run of ia_marl.py, whose scenario and first seed's policy replace --env-id and the script"""
    exploration_noise: float | None = None
    """standard deviation of the noise on the actions (default: the run's, or ia_marl.py's default)"""
    p_missing: tuple[float, ...] = (0.2, 0.4, 0.6, 0.7)
    """rates of independent loss"""
    focus: float = 0.4
    """the rate of the bursts, of GAIN's variants and of the picture; it is added to --p-missing"""
    burst_length: tuple[float, ...] = (5,)
    """mean lengths of the bursts; give no value to skip them"""
    variants: bool = True
    """add GAIN without its adversarial term, and with windows of 2 and 4"""
    train_episodes: int = 4000
    """episodes that each imputer learns from, once each"""
    eval_episodes: int = 500
    """further episodes, on which it is scored"""
    figure: Path = Path("imputation.png")
    """where the picture of the first scored episode goes"""
    seed: int = 1
    """seed of the episodes, the losses and the imputers"""
    cuda: bool = False
    """use a GPU if there is one"""
    fast_matmul: bool = False
    """round the inputs of matrix products to bfloat16 or TF32"""


def record(settings: Any, agents: Any, count: int) -> tuple[Any, Any]:
    """The env and `count` episodes with exploration, played by the first seed of `agents` or, if None, by a script."""
    import ia_marl

    env, play = ia_marl.make_env(settings, count)

    def policy(obs: Annotated[Tensor, "N O B"]) -> Annotated[Tensor, "N A B"]:
        if agents is not None:
            return agents.act(obs.repeat(1, 1, agents.args.num_seeds), explore=True)[..., :count]
        if settings.env_id == "tag":  # predators head for the prey; it shuns whatever is near, and the edge
            actions = F.normalize(env.offset[:, -1], dim=1)
            actions[-1] = -0.3 * (env.offset[-1] / env.distance[-1, :, None] ** 3).sum(0) - 4 * env.pos[-1] ** 3
        else:  # the speaker names the goal, and the listener drives there
            actions = env.script(told=True)
            actions[0] = (obs[0, : env.colours] - 0.4).sign()
        return (actions.clamp(-1, 1) + settings.exploration_noise * torch.randn_like(actions)).clamp(-1, 1)

    return env, play(policy)


def draw(args: Args, learner: Any, agent: str, table: Tensor, truth: Tensor, filled: dict[str, Tensor]) -> None:
    """The last agent's first observed number, first action and reward over one episode. Tensors are (T + 1, C)."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 6), layout="constrained")
    panels = figure.subplots(3, sharex=True)
    for field, (panel, label) in enumerate(zip(panels, ("observation[0]", "action[0]", "reward"), strict=True)):
        column = int(((learner.field == field) & (learner.owner == learner.owner.max())).nonzero()[0])
        lost = table[:-1, column].isnan().nonzero().flatten()
        panel.plot(truth[:-1, column].tolist(), color="0.6", label="truth")
        panel.plot(table[:-1, column].tolist(), "ko", markersize=4, label="arrived")
        for name, colour, marker in ("gain", "#E69F00", "s"), ("interpolate", "#56B4E9", "^"), ("residual", "#0072B2", "x"):
            panel.plot(lost.tolist(), filled[name][lost, column].tolist(), marker, color=colour, label=name)
        panel.set_ylabel(label)
    panels[-1].set_xlabel("step")
    panels[0].set_title(f"{agent} in {learner.args.env_id}, p = {args.focus:g}, in the environment's units")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(args.figure, dpi=90)


def compare(args: Args) -> None:
    """Print one Markdown table per scenario, and draw the first scenario."""
    import envs
    import ia_marl
    import runlog

    runlog.require(args, "train_episodes eval_episodes", "above 0", lambda x: x > 0)
    runlog.require(args, "seed exploration_noise", "0 or more", lambda x: x >= 0)
    if not all(0 < p < 1 for p in (*args.p_missing, args.focus)):
        raise runlog.UserError("--p-missing and --focus are probabilities above 0 and below 1. For 20% loss, pass 0.2.")
    if args.figure.suffix not in (".png", ".pdf", ".svg") or not args.figure.parent.is_dir():
        raise runlog.UserError(f"Cannot draw to {args.figure}. Give --figure a .png, .pdf or .svg file in an existing folder.")
    links = [(p, None) for p in sorted({*args.p_missing, args.focus})] + [(args.focus, b) for b in args.burst_length]
    with runlog.checking_input():
        for p, burst in links:
            envs.Link([p], burst)
    titles = [f"p = {p:g}" + (f", bursts of {burst:g}" if burst else "") for p, burst in links]
    agents = ia_marl.load_agents(args.run_dir) if args.run_dir else None
    variants: dict[str, Any] = {f"gain, window {window}": {"window": window} for window in (2, 4)}
    variants["gain, no adversary"] = {"adversarial": False}
    scenarios = [agents.args] if agents else [ia_marl.Args(env_id=name) for name in args.env_id]
    for settings in scenarios:
        torch.manual_seed(args.seed)
        if args.exploration_noise is not None:
            settings.exploration_noise = args.exploration_noise
        env, episodes = record(settings, agents, args.train_episodes + args.eval_episodes)
        learner = ia_marl.Learner(replace(settings, num_seeds=1, buffer_size=1, imputer="token", lose="record"), env)
        cells: dict[str, list[str]] = {name: [""] * len(links) for name in (*NAMES, *(variants if args.variants else ()))}
        for k, (p, burst) in enumerate(links):
            torch.manual_seed(args.seed)  # a cell does not depend on which others were asked for
            learner.link, in_focus = envs.Link([p] * len(env.names), burst), (p, burst) == (args.focus, None)
            parts = [x.split([args.train_episodes, args.eval_episodes], 1) for x in learner.transmit(episodes)[:3]]
            (_, *train), (truth, table, exists) = zip(*parts, strict=True)
            filled = {}
            for name in cells if in_focus else NAMES:
                torch.manual_seed(args.seed)
                imputer = gain.GAIN(1, learner.owner, **variants[name]) if name in variants else make(name, 1, learner.owner)
                for rollout in zip(*(x.split(20, 1) for x in train), strict=True):
                    imputer.learn(*rollout)
                completed = imputer.fill(table, exists)
                _, *errors = ia_marl.imputation_errors(learner, truth, table, completed).values()
                cells[name][k], filled[name] = " / ".join(f"{x.item():.3f}" for x in errors), completed[0, 0]
            if in_focus and settings is scenarios[0]:
                draw(args, learner, env.names[-1], table[0, 0], truth[0, 0], filled)
        print(f"\n{settings.env_id}: RMSE of lost observations / actions / rewards, in the environment's units\n")
        print("| Imputer | " + " | ".join(titles) + " |\n" + "|---" * (1 + len(links)) + "|")
        print("\n".join(f"| {name} | " + " | ".join(row) + " |" for name, row in cells.items()), flush=True)


if __name__ == "__main__":
    import runlog

    runlog.cli(compare, Args)
