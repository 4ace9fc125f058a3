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
from typing import Annotated, Any, NamedTuple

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
        window = (at(part, row[:, None]) * shown for part in (view.values, view.arrived))
        return (
            View(*window, at(view.ends, edges), at(view.distances, edges) + wider),
            at(values, row),
            hidden & at(arrived, row),
        )

    def learn(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> None:
        """`steps` gradient steps for each five episodes, up to 160 episodes: more cost time and add little."""
        self.moments.learn(x.where(exists, torch.nan).flatten(1, 2))
        self.at_risk |= (exists & x.isnan()).any((1, 2))[..., None]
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
