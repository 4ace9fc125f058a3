"""Every other way to fill a hole, behind GAIN's interface: `learn(x, exists)` and `fill(x, exists)` (see gain.py).

    random       U(least, greatest) of the column        the IA-MARL paper's Section 5.3
    token        -1                                      its Appendix B
    mean         the column's mean
    interpolate  a straight line in time between the two ends of the gap
    residual     that line, plus a network's correction, learnt by hiding records that did arrive

Shapes: S seeds, E episodes, T steps, C columns, G groups (columns that are lost together), B examples.
"""

import math
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import gain
import stacked

NAMES = ("gain", "random", "token", "mean", "interpolate", "residual")


def gap_ends(x: Annotated[Tensor, "S E T C"], arrived: Tensor) -> tuple[Annotated[Tensor, "2 S E T C"], Tensor]:
    """The nearest arrived value before each cell and after it, and how many steps away it is: 0 and inf if there is none."""
    T, clean = x.shape[2], x.where(arrived, 0)
    x, arrived = (torch.stack([part, part.flip(2)]) for part in (clean, arrived))  # "after" is "before" in reversed time
    time = torch.arange(T, dtype=x.dtype)[:, None]
    latest, index = F.pad(time.where(arrived, -torch.inf), (0, 0, 1, -1), value=-torch.inf).cummax(3)
    values, distances = F.pad(x, (0, 0, 1, -1)).gather(3, index), time - latest
    return torch.stack([values[0], values[1].flip(2)]), torch.stack([distances[0], distances[1].flip(2)])


def line(values: Tensor, distances: Tensor) -> Tensor:
    """Weighting each end by 1 / distance is linear interpolation. A single end is held, and none gives 0."""
    return (values / distances).sum(0) / distances.reciprocal().sum(0).clamp(min=1e-9)


class Simple(nn.Module):
    """random, token, mean and interpolate: all that they learn is each column's range and mean."""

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
        if self.name == "interpolate":  # about the mean, so that a column lost for a whole episode gets its mean
            guess = guess + line(*gap_ends(x - guess, exists & ~x.isnan()))
        return torch.where(x.isnan(), guess, x)


class Residual(nn.Module):
    """x_bar = line + miss * f(the row, the ends of its gaps, its window), with one network f per seed."""

    def __init__(
        self, seeds: int, groups: Annotated[Tensor, "C"], window: int = 1, steps: int = 1, hidden: int = 128, batch: int = 128
    ) -> None:
        super().__init__()
        self.groups, self.window, self.steps, self.batch = groups, window, steps, batch
        self.member = F.one_hot(groups).float()  # (C, G)
        C, G = self.member.shape
        self.moments, self.misses = stacked.Moments(seeds, C), stacked.Moments(seeds, C)
        self.at_risk = nn.Buffer(torch.zeros(seeds, 1, C, dtype=torch.bool))  # columns that have had a hole
        self.net = stacked.MLP(seeds, [(3 + 2 * window) * C + (3 + 2 * window) * G, hidden, hidden, C])
        self.net.constants[-2].zero_()  # untrained, it is plain interpolation
        self.net.constants[-1].zero_()
        self.adam = stacked.Adam(self.net, 2e-3)

    def prepare(self, x: Tensor, exists: Tensor) -> tuple[Tensor, ...]:
        """Standardised values, which of them arrived, and the gaps' ends, as (..., S, E * T, C). No NaN gets past."""
        mean, deviation = (part[:, None] for part in self.moments())
        arrived = exists & ~x.isnan()
        z = ((x - mean) / deviation).where(arrived, 0)
        return tuple(part.flatten(-3, -2) for part in (z, arrived, *gap_ends(z, arrived)))

    def miss(self) -> Tensor:
        count, _, square = self.misses.sums
        return (square / count.clamp(min=1e-9)).sqrt().float()

    def features(self, z: Tensor, shown: Tensor, values: Tensor, distances: Tensor, rows: Tensor, T: int, skip: Tensor) -> Any:
        side, room = (2 * torch.arange(2) - 1).view(2, 1, 1, 1), torch.stack([rows % T, T - 1 - rows % T])

        def look(beyond: Tensor) -> tuple[Tensor, Tensor]:
            beyond = beyond.minimum(room)
            at = rows + side * beyond
            return values.gather(2, at), distances.gather(2, at) + beyond

        ends, far = look(skip)
        base, unit = line(ends, far), self.miss() + 0.02
        columns, flags = [base, shown * (z - base) / unit, ends[1] - ends[0]], [shown.float(), *far.reciprocal()]
        for k in range(self.window):
            value, distance = look(skip.clamp(min=k)) if k else (ends, far)
            columns += [*(value * (distance == k + 1))]
            flags += [*(distance == k + 1).float()]
        return base, torch.cat([*columns, *(torch.stack(flags) @ (self.member / self.member.sum(0).clamp(min=1)))], 2).mT

    def learn(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> None:
        S, E, T, C = x.shape
        self.moments.learn(x.where(exists, torch.nan).flatten(1, 2))
        holes = (exists & x.isnan()).flatten(1, 2)
        self.at_risk |= holes.any(1, keepdim=True)
        z, arrived, values, distances = self.prepare(x, exists)
        self.misses.learn((z - line(values, distances)).where(arrived, torch.nan), decay=0.99)
        updates = self.steps * min(math.ceil(E / 5), 32)
        count = ((arrived & self.at_risk).float() @ self.member > 0).flatten(1).cumsum(1)
        draws = (torch.rand(S, updates * self.batch) * count[:, -1:]).long()
        picks = torch.searchsorted(count, draws, right=True).clamp(max=count.shape[1] - 1)[..., None]
        rows, group = picks // self.member.shape[1], picks % self.member.shape[1]
        hidden = (group == self.groups) & self.at_risk
        here, there = rows.expand(-1, -1, C), ((rows + T) % (E * T)).expand(-1, -1, C)
        skip = (distances.gather(2, there.expand(2, -1, -1, -1)).clamp(max=T).long() - 1) * (hidden & holes.gather(1, there))
        z, arrived = z.gather(1, here), arrived.gather(1, here)
        base, inputs = self.features(z, arrived & ~hidden, values, distances, rows, T, skip)
        targets, scored = ((z - base) / (self.miss() + 1e-6)).mT, (arrived & hidden).mT
        for batch, target, weight in zip(*(part.split(self.batch, 2) for part in (inputs, targets, scored)), strict=True):
            self.adam.step((F.smooth_l1_loss(self.net(batch), target, reduction="none") * weight).sum(1).mean(1))

    def fill(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> Annotated[Tensor, "S E T C"]:
        z, arrived, values, distances = self.prepare(x, exists)
        rows = torch.arange(z.shape[1])[:, None].expand(len(z), -1, 1)
        base, inputs = self.features(z, arrived, values, distances, rows, x.shape[2], torch.zeros_like(z, dtype=torch.long))
        mean, deviation = self.moments()
        guess = mean + deviation * (base + self.miss() * self.net(inputs, frozen=True).mT)
        return torch.where(x.isnan(), guess.reshape(x.shape), x)


def make(name: str, seeds: int, groups: Annotated[Tensor, "C"], window: int = 1, steps: int = 1) -> Any:
    """The imputer that --imputer names. `window` and `steps` matter only to gain and residual."""
    if name not in NAMES:
        raise ValueError(f"There is no imputer called {name!r}. Choose one of {', '.join(NAMES)}.")
    if name in ("gain", "residual"):
        return (gain.GAIN if name == "gain" else Residual)(seeds, groups, window, steps)
    return Simple(name, seeds, len(groups))
