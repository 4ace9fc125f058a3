"""Every other way to fill a hole. Each is a gain.Imputer.

    random       U(least, greatest) of the column       the IA-MARL paper's Section 5.3
    token        -1                                     its Appendix B
    mean         the column's mean
    interpolate  a straight line in time between the two ends of the gap
    residual     that line plus a network's correction, learnt by hiding records that did arrive

`fill_episodes` applies any of them to a log of your own, and `python imputers.py` compares them (docs/imputers.md).
Shapes: S seeds, E episodes, T steps, C columns, G groups (columns that are lost together), W window steps, B examples.
"""

import math
import runpy
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import gain
import stacked

NAMES = ("gain", "random", "token", "mean", "interpolate", "residual")
BEFORE, AFTER = 0, 1  # the two ends of a gap


def gap_ends(x: Annotated[Tensor, "... T"], arrived: Tensor) -> tuple[Annotated[Tensor, "2 ... T"], Tensor]:
    """The nearest arrived value strictly before each step and strictly after it, and its distance: 0 and inf if none."""

    def both_ways(series: Tensor) -> Tensor:
        """In reversed time, after is before. The shift by one step keeps a cell from being its own end."""
        return F.pad(torch.stack([series, series.flip(-1)]), (1, 0))[..., :-1]

    def in_true_time(pair: Tensor) -> Tensor:
        return torch.stack([pair[BEFORE], pair[AFTER].flip(-1)])

    time = torch.arange(x.shape[-1], dtype=x.dtype)
    arrival_times = (time - 1).where(both_ways(arrived), -torch.inf)
    latest, index = arrival_times.cummax(-1)
    ends = both_ways(x.where(arrived, 0)).gather(-1, index)
    return in_true_time(ends), in_true_time(time - latest)


def line(ends: Annotated[Tensor, "2 ..."], distances: Tensor) -> Tensor:
    """Weighting each end by 1 / distance is linear interpolation. A single end is held, and none gives 0."""
    before, after = distances.reciprocal()
    return (before * ends[BEFORE] + after * ends[AFTER]) / (before + after).clamp(min=1e-9)


class Simple(nn.Module):
    """random, token, mean and interpolate. All that they learn is each column's range or mean."""

    def __init__(self, name: str, seeds: int, columns: int) -> None:
        super().__init__()
        self.name = name
        self.ranges = gain.Ranges(seeds, columns)
        self.moments = stacked.Moments(seeds, columns)

    def learn(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> None:
        if self.name == "random":
            self.ranges.learn(x, exists)
        if self.name in ("mean", "interpolate"):
            self.moments.learn(x.where(exists, torch.nan).flatten(1, 2))

    def fill(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> Annotated[Tensor, "S E T C"]:
        if self.name == "token":
            return x.masked_fill(x.isnan(), -1)
        if self.name == "random":
            low, width = self.ranges()
            return torch.where(x.isnan(), low + width * torch.rand_like(x), x)
        mean, _ = self.moments()
        guess = mean[:, None]
        if self.name == "interpolate":  # about the mean, which a column that is lost for a whole episode then gets
            arrived = exists & ~x.isnan()
            ends, distances = gap_ends((x - guess).mT, arrived.mT)
            guess = guess + line(ends, distances).mT
        return torch.where(x.isnan(), guess, x)


class View(NamedTuple):
    """What is known around each of B steps, in standard deviations from each column's mean."""

    values: Annotated[Tensor, "S W C B"]  # the window, with 0 for whatever did not arrive
    arrived: Annotated[Tensor, "S W C B"]
    ends: Annotated[Tensor, "2 S C B"]  # these two are those of gap_ends
    distances: Annotated[Tensor, "2 S C B"]


class Residual(nn.Module):
    """x_bar = line + miss * f(view), where `miss` is the line's usual error in that column and f is one network per seed.

    f is scored only on records that did arrive and were hidden from it, so it learns the very job of filling a hole.
    """

    def __init__(
        self, seeds: int, groups: Annotated[Tensor, "C"], window: int = 1, steps: int = 1, hidden: int = 96, batch: int = 128
    ) -> None:
        super().__init__()
        self.groups = groups
        self.window = window  # also the place of a window's middle step
        self.steps = steps
        self.batch = batch

        member = F.one_hot(groups).T.float()
        self.member = member / member.sum(1, keepdim=True).clamp(min=1)  # (G, C): averages each group's columns
        G, C = member.shape
        W = 2 * window + 1

        self.moments = stacked.Moments(seeds, C)
        self.misses = nn.Buffer(torch.zeros(2, seeds, C, 1))  # the line's summed squared error, and the count
        self.at_risk = nn.Buffer(torch.zeros(seeds, C, 1, dtype=torch.bool))  # the columns that have ever had a hole

        inputs = (W + 4) * C + (W + 2) * G  # see `inputs`
        self.net = stacked.MLP(seeds, [inputs, C + hidden, C])
        for weights in self.net.constants:  # all that reaches the output starts at zero, so untrained it is the plain line
            weights[:, :C] = 0
        self.average = self.net.make_target()
        self.adam = stacked.Adam(self.net, 0.04 / math.sqrt(inputs))  # Adam's noise in a unit grows with its inputs

    def view(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> View:
        """The view from all B = E * T steps. No NaN gets past this door."""
        C = x.shape[3]
        mean, deviation = self.moments()
        arrived = exists & ~x.isnan()
        z = ((x - mean[:, None]) / deviation[:, None]).where(arrived, 0)
        ends, distances = gap_ends(z.movedim(3, 1).contiguous(), arrived.movedim(3, 1).contiguous())
        return View(
            values=gain.windows(z, self.window).unflatten(1, (-1, C)),
            arrived=gain.windows(arrived.float(), self.window).unflatten(1, (-1, C)),
            ends=ends.flatten(3),
            distances=distances.flatten(3),
        )

    def inputs(self, view: View) -> tuple[Annotated[Tensor, "S F B"], Annotated[Tensor, "S C B"], Annotated[Tensor, "S C 1"]]:
        """The network's inputs, the line, and the unit of the network's outputs."""
        squared_error, count = self.misses
        miss = (squared_error / count.clamp(min=1e-9)).sqrt() + 0.02
        guess = line(view.ends, view.distances)
        rise = view.ends[AFTER] - view.ends[BEFORE]
        slope = rise / (view.distances[BEFORE] + view.distances[AFTER]) / miss

        # Where a record did arrive, the line's error on it tells of the line's error on the other agents' records.
        surprise = view.arrived[:, self.window] * (view.values[:, self.window] - guess) / miss

        # There are few flags among many values, and they decide what each value means, so they are made louder.
        nearness = view.distances.reciprocal().transpose(0, 1)
        flags = self.member @ torch.cat([view.arrived, nearness], 1)  # (S, W + 2, G, B)
        loud_flags = 4 * flags.flatten(1, 2) - 2

        return torch.cat([view.values.flatten(1, 2), guess, surprise, rise, slope, loud_flags], 1), guess, miss

    @staticmethod
    def correction(params: list[Tensor], inputs: Annotated[Tensor, "S F B"]) -> Annotated[Tensor, "S C B"]:
        """f: a linear map, plus one layer in which each unit gates its mirror image.

        The right correction is mostly linear in the values, by a map that depends on which of them arrived.
        That is a product, which a gate has and ReLUs must piece together.
        """
        w1, b1, w2, b2 = params
        C = b2.shape[1]
        h = torch.baddbmm(b1, w1, inputs)  # (S, C + hidden, B)
        return h[:, :C] + torch.baddbmm(b2, w2, h * h.flip(1).sigmoid())

    def hide(self, view: View, steps: int, count: int) -> tuple[View, Annotated[Tensor, "S C B"], Annotated[Tensor, "S C B"]]:
        """Draw `count` records that arrived. Returns the view as if each alone were lost, its values, and its cells."""
        values = view.values[:, self.window]
        arrived = view.arrived[:, self.window] > 0
        S, _, rows = values.shape

        def at(x: Tensor, index: Tensor) -> Tensor:
            return x.gather(-1, index.expand(*x.shape[:-1], count))

        # Draw evenly among the records that arrived and could have been lost.
        candidates = self.member @ (arrived & self.at_risk).float() > 0  # (S, G, E * T)
        tally = candidates.flatten(1).cumsum(1)
        draws = (torch.rand(S, count) * tally[:, -1:]).long()
        record = torch.searchsorted(tally, draws, right=True)[:, None]  # (S, 1, B); of no group if nothing arrived
        row = record % rows
        hidden = (record // rows == self.groups[:, None]) & self.at_risk  # (S, C, B)

        # Under independent loss that is a fair sample of the holes. In bursts real gaps are longer, so half of the
        # examples also lose the gap, if any, that the next episode has at this step. `wider` is its steps on each side.
        other = (row + steps) % rows
        time = row % steps
        borrow = hidden & ~at(arrived, other) & (torch.rand(S, 1, count) < 0.5)
        to_edges = torch.stack([time, steps - 1 - time])
        wider = (at(view.distances, other) - 1).minimum(to_edges) * borrow  # (2, S, C, B)
        gap_edges = torch.stack([row - wider[BEFORE].long(), row + wider[AFTER].long()])

        offset = torch.arange(-self.window, self.window + 1)[:, None, None]
        in_gap = (offset >= -wider[BEFORE, :, None]) & (offset <= wider[AFTER, :, None])
        shown = ~(hidden[:, None] & in_gap)  # (S, W, C, B)
        blinded = View(
            values=at(view.values, row[:, None]) * shown,
            arrived=at(view.arrived, row[:, None]) * shown,
            ends=at(view.ends, gap_edges),
            distances=at(view.distances, gap_edges) + wider,
        )
        return blinded, at(values, row), hidden & at(arrived, row)

    def learn(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> None:
        """`steps` gradient steps for each five episodes, up to 160 episodes: more cost time and add little."""
        _, E, T, _ = x.shape
        updates = self.steps * min(math.ceil(E / 5), 32)
        self.moments.learn(x.where(exists, torch.nan).flatten(1, 2))
        self.at_risk.logical_or_((exists & x.isnan()).any((1, 2))[..., None])
        view = self.view(x, exists)

        # How far off is the line, on the values that we know?
        arrived = view.arrived[:, self.window]
        errors = arrived * (view.values[:, self.window] - line(view.ends, view.distances)).square()
        self.misses.mul_(0.99).add_(torch.stack([errors, arrived]).sum(3, keepdim=True))

        blinded, truth, hidden = self.hide(view, T, updates * self.batch)
        inputs, guess, miss = self.inputs(blinded)
        targets = (truth - guess) / miss
        for start in range(0, updates * self.batch, self.batch):
            batch = slice(start, start + self.batch)
            proposal = self.correction(self.net.params, inputs[..., batch])
            loss = F.smooth_l1_loss(proposal, targets[..., batch], reduction="none")
            self.adam.step((loss * hidden[..., batch]).sum(1).mean(1))

        # `fill` uses the weights averaged over the last tenth of training, at most 50 calls, which removes Adam's noise.
        stacked.update_targets(self, (10 * updates / self.adam.count[:, 0]).clamp(0.02, 1))

    def fill(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> Annotated[Tensor, "S E T C"]:
        inputs, guess, miss = self.inputs(self.view(x, exists))
        z = guess + miss * self.correction(self.average.constants, inputs)
        mean, deviation = self.moments()
        proposal = mean + deviation * z.mT
        return torch.where(x.isnan(), proposal.reshape(x.shape), x)


def make(
    name: str, seeds: int, groups: Annotated[Tensor, "C"], window: int = 1, steps: int = 1, hiding: float = 0.0
) -> gain.Imputer:
    """The imputer that --imputer names. `window` and `steps` matter only to gain and residual, and `hiding` to gain."""
    if name not in NAMES:
        raise ValueError(f"There is no imputer called {name!r}. Choose one of {', '.join(NAMES)}.")
    if name == "gain":
        return gain.GAIN(seeds, groups, window, steps, hiding=hiding)
    if name == "residual":
        return Residual(seeds, groups, window, steps)
    return Simple(name, seeds, len(groups))


def fill_episodes(episodes: Any, imputer: str = "residual", seed: int = 0, steps: int = 1000) -> Any:
    """Return a copy of a log with its NaN holes filled. The imputer learns from this log alone.

    `episodes` is a float NumPy array or tensor, episodes by steps by columns, or a list of them, each steps by columns,
    whose lengths may differ. The result is of the same kind. `steps` is the number of gradient steps of gain or residual.
    """
    if steps < 1:
        raise ValueError(f"`steps` must be above 0, not {steps}.")
    if isinstance(episodes, list | tuple):
        parts = list(episodes)
        if not parts or any(
            not isinstance(part, Tensor | np.ndarray) or part.ndim != 2 or part.shape[1:] != parts[0].shape[1:]
            for part in parts
        ):
            raise ValueError("A list of episodes must hold arrays or tensors, steps by columns, with the same columns.")
        joined = torch.cat(parts) if isinstance(parts[0], Tensor) else np.ma.concatenate(parts)
        rows = gain.as_float64(joined, "steps by columns")
        lengths = [len(part) for part in parts]
        filled = fill_rows(rows, lengths, imputer, seed, steps).split(lengths)
        return [gain.with_holes_filled(part, new) for part, new in zip(parts, filled, strict=True)]
    values = gain.as_float64(episodes, "episodes by steps by columns")
    E, T, _ = values.shape
    return gain.with_holes_filled(episodes, fill_rows(values.flatten(0, 1), [T] * E, imputer, seed, steps).view_as(values))


def fill_rows(rows: Annotated[Tensor, "steps C"], lengths: list[int], name: str, seed: int, steps: int) -> Tensor:
    """`fill_episodes`, on episodes of the given lengths that are laid end to end."""
    low, width = gain.unit_scale(rows)

    def padded(pieces: Sequence[Tensor]) -> tuple[Annotated[Tensor, "1 E T C"], Tensor]:
        x = pad_sequence(list(pieces), batch_first=True)
        exists = pad_sequence([torch.ones_like(piece, dtype=torch.bool) for piece in pieces], batch_first=True)
        return x[None], exists[None]

    with gain.own_torch_state(rows.device, seed):
        imputer = make(name, 1, gain.columns_lost_together(rows), hiding=gain.HIDING)
        if name == "token" or not rows.isnan().any():  # the token is -1 in the log's own units
            return rows.nan_to_num(-1)
        episodes = ((rows - low) / width.where(width > 0, 1)).float().split(lengths)

        # It learns as in training, from 20 short episodes at a time, with one gradient step for each five.
        pieces = [piece for episode in episodes for piece in episode.split(50) if len(piece)]
        order = torch.randperm(len(pieces)).tolist()
        if name in ("gain", "residual"):
            # A small log is gone through at most 100 times, or the network would learn it by heart.
            rounds = math.ceil(min(steps / 4, 100 * len(pieces) / 20))
            order = (order * math.ceil(20 * rounds / len(order)))[: 20 * rounds]
        for start in range(0, len(order), 20):
            imputer.learn(*padded([pieces[k] for k in order[start : start + 20]]))

        filled = []
        at_once = max(1, 10_000 // max(lengths))  # episodes, so that memory stays flat
        for start in range(0, len(episodes), at_once):
            some = episodes[start : start + at_once]
            if any(len(episode) for episode in some):
                completed = imputer.fill(*padded(some))[0]
                filled += [done[: len(episode)] for done, episode in zip(completed, some, strict=True)]
    return low + width * torch.cat(filled)


if __name__ == "__main__":  # the comparison plays episodes and draws, which no learner that imports this file needs
    runpy.run_module("reproduce.imputer_errors", run_name="__main__")
