"""GAIN (Yoon et al., 2018) as the IA-MARL paper uses it: fill the holes of a table, or of a sequence of rows.

    Eq. 7   X_t = (tau_{t-1}, tau_t, tau_{t+1})       windows
    Eq. 8   X_bar = G(M * X, M, (1 - M) * Z)          GAIN.generate        proposes a value for every entry
    Eq. 9   X_hat = M * X + (1 - M) * X_bar           GAIN.generate        keeps every entry that did arrive
    Eq. 10  M_hat = D(X_hat, B * M + 0.5 (1 - B))     GAIN.discriminate    guesses which records arrived
    Eq. 11, Eq. 12                                    discriminator_loss, generator_loss
    Alg. 1  one step on D, then one on G              GAIN.update

An imputer has two methods, `learn(x, exists)` and `fill(x, exists)`. x is (S seeds, E episodes, T steps, C columns),
with NaN in every hole. `exists` is False where there was never a value to lose (after an agent has left, say): such
a cell is neither data nor a hole. Columns that are lost together, one agent's record, share a number in `groups`.
"""

from typing import Annotated

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import stacked


def windows(x: Annotated[Tensor, "S E T C"], reach: int) -> Annotated[Tensor, "S (2*reach+1)*C E*T"]:
    """Eq. 7: steps t - reach to t + reach as one column. Beyond its own episode's ends a window holds zeros."""
    padded = F.pad(x.permute(0, 3, 1, 2), (reach, reach))  # (S, C, E, T + 2 reach)
    return torch.cat([padded[..., k : k + x.shape[2]] for k in range(2 * reach + 1)], 1).flatten(2)


class Ranges(nn.Module):
    """The least and greatest value that has arrived so far, for each seed and column."""

    def __init__(self, seeds: int, columns: int) -> None:
        super().__init__()
        self.least = nn.Buffer(torch.full((seeds, 1, 1, columns), torch.inf))
        self.greatest = nn.Buffer(torch.full((seeds, 1, 1, columns), -torch.inf))

    def learn(self, x: Tensor, exists: Tensor) -> None:
        arrived = exists & ~x.isnan()
        self.least.clamp_(max=x.where(arrived, torch.inf).amin((1, 2), keepdim=True))
        self.greatest.clamp_(min=x.where(arrived, -torch.inf).amax((1, 2), keepdim=True))

    def forward(self) -> tuple[Tensor, Tensor]:
        """Each column's low end and width; both are 0 until a value has arrived."""
        return self.least.nan_to_num(posinf=0), (self.greatest - self.least).clamp(min=0)


def discriminator_loss(logits: Tensor, arrived: Tensor, judged: Tensor) -> Annotated[Tensor, "S"]:
    """Eq. 11, on (S, records, B). Only records with b = 0 are `judged`: the hint gave the others away."""
    return (F.binary_cross_entropy_with_logits(logits, arrived, reduction="none") * judged).sum(1).mean(1)


def generator_loss(logits: Tensor, arrived: Tensor, judged: Tensor) -> Annotated[Tensor, "S"]:
    """Eq. 12's first term: -log m_hat over the lost records that D had to judge."""
    return -(F.logsigmoid(logits) * (1 - arrived) * judged).sum(1).mean(1)


class GAIN(nn.Module):
    """One generator and one discriminator per seed. The defaults are those of the paper's Appendix A."""

    def __init__(
        self,
        seeds: int,
        groups: Annotated[Tensor, "C"],
        window: int = 1,  # t' of the paper's footnote 2; 0 treats every row alone
        steps: int = 1,  # runs of Algorithm 1 on each refresh; the paper does not say
        refresh: int = 5,  # episodes in D_GAIN, which is emptied after each training
        hidden: int = 128,
        hint_probability: float = 0.5,
        alpha: float = 100.0,
        adversarial: bool = True,  # False leaves only the reconstruction term of Eq. 12
    ) -> None:
        super().__init__()
        self.window, self.steps, self.refresh = window, steps, refresh
        self.hint_probability, self.alpha, self.adversarial = hint_probability, alpha, adversarial
        member = F.one_hot(groups).T.float()  # (agents, C)
        self.member = torch.block_diag(*[member] * (2 * window + 1))  # (records, columns) of a whole window
        records, columns = self.member.shape
        self.ranges, self.moments = Ranges(seeds, len(groups)), stacked.Moments(seeds, len(groups))
        self.centre = nn.Buffer(torch.zeros(seeds, columns, 1))  # each column's mean, on the [0, 1] scale
        self.generator = stacked.MLP(seeds, [2 * columns, hidden, hidden, columns])
        self.discriminator = stacked.MLP(seeds, [columns + records, hidden, hidden, records])
        self.generator_adam = stacked.Adam(self.generator, 1e-3)
        self.discriminator_adam = stacked.Adam(self.discriminator, 1e-3)

    def calibrate(self, x: Tensor, exists: Tensor) -> None:
        """Learn the columns' ranges and means, from values that arrived and no others."""
        self.ranges.learn(x, exists)
        self.moments.learn(x.where(exists, torch.nan).flatten(1, 2))
        low, width = (bound.flatten(1, 2) for bound in self.ranges())
        self.centre.copy_(((self.moments()[0] - low) / (width + 1e-6)).mT.repeat(1, 2 * self.window + 1, 1))

    def prepare(self, x: Tensor, exists: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Windows of M * X on the [0, 1] scale of G's sigmoid, of M, and of the holes. No NaN gets past this door."""
        low, width = self.ranges()
        arrived = exists & ~x.isnan()
        scaled = ((x - low) / (width + 1e-6)).where(arrived, 0)
        data, mask, holes = (windows(part.float(), self.window) for part in (scaled, arrived, exists & ~arrived))
        return data, mask, holes

    def generate(self, data: Tensor, mask: Tensor, holes: Tensor, frozen: bool) -> tuple[Tensor, Tensor]:
        noise = 0.01 * torch.rand_like(data)  # Z sits in the holes of M * X, at the scale that GAIN's authors use
        # Eq. 6 rewards G for copying its input. Centring that input makes a copied hole the column's mean;
        # uncentred it would be the column's minimum, and the error would grow the longer G trained.
        shown = (mask * (data - self.centre)).addcmul_(holes, noise)
        proposal = self.generator(torch.cat([shown, mask], 1), frozen).sigmoid()  # Eq. 8
        return proposal, data + holes * proposal  # Eq. 9

    def hint(self, arrived: Annotated[Tensor, "S records B"]) -> tuple[Tensor, Tensor]:
        """Eq. 10: H and B. One b per agent and step: a b per feature would give nearly every record away."""
        told = (torch.rand_like(arrived) < self.hint_probability).float()
        return told * arrived + 0.5 * (1 - told), told

    def discriminate(self, completed: Tensor, mask: Tensor, holes: Tensor, frozen: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Eq. 10: the logit of m_hat, the true m, and whether D is judged on it, for each record of the window."""
        arrived = (self.member @ holes == 0).float()
        hint, told = self.hint(arrived)
        judged = (1 - told) * (self.member @ (mask + holes) > 0)  # a record beyond the episode's edge is no test of D
        return self.discriminator(torch.cat([completed, hint], 1), frozen), arrived, judged

    def update(self, data: Tensor, mask: Tensor, holes: Tensor) -> None:
        """Algorithm 1. Z and H are drawn afresh for each of its two halves."""
        if self.adversarial:
            _, completed = self.generate(data, mask, holes, frozen=True)
            self.discriminator_adam.step(discriminator_loss(*self.discriminate(completed, mask, holes, frozen=False)))
        proposal, completed = self.generate(data, mask, holes, frozen=False)
        loss = self.alpha * (mask * (proposal - data).square()).sum(1).mean(1)  # Eq. 6
        if self.adversarial:
            loss = loss + generator_loss(*self.discriminate(completed, mask, holes, frozen=True))
        self.generator_adam.step(loss)

    def learn(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> None:
        """Train on each five new episodes and then forget them, so that GAIN follows the current policy."""
        self.calibrate(x, exists)
        for batch in zip(*(part.split(self.refresh * x.shape[2], 2) for part in self.prepare(x, exists)), strict=True):
            for _ in range(self.steps):
                self.update(*batch)

    def fill(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> Annotated[Tensor, "S E T C"]:
        """Take each lost value from the middle of its own window. Arrived values come back bit for bit."""
        proposal, _ = self.generate(*self.prepare(x, exists), frozen=True)
        middle = proposal.chunk(2 * self.window + 1, 1)[self.window].mT.reshape(x.shape)
        low, width = self.ranges()
        return torch.where(x.isnan(), low + width * middle, x)


def impute_table(x: Annotated[Tensor, "rows columns"], seed: int = 0, steps: int = 2000) -> Tensor:
    """Return a copy of a 2-D float tensor with its NaN holes filled. The caller's random state is left alone."""
    if not isinstance(x, Tensor) or x.ndim != 2 or not x.is_floating_point() or x.numel() == 0:
        raise ValueError("impute_table takes a non-empty 2-D float tensor, rows by columns, with NaN in the holes.")
    if x.isinf().any():
        raise ValueError("The table holds an infinite value, which cannot be scaled to [0, 1]. Replace it with NaN.")
    if empty := x.isnan().all(0).nonzero().flatten().tolist():
        raise ValueError(f"Columns {empty} (counted from 0) hold no value to learn from. Drop them.")
    x = x.detach()
    if not x.isnan().any():
        return x.clone()
    # Scale in float64 first, so that a column of timestamps or of tiny numbers keeps its detail in float32.
    low = x.double().nan_to_num(torch.inf).amin(0)
    width = x.double().nan_to_num(-torch.inf).amax(0) - low
    table = ((x - low) / width.where(width > 0, 1)).float()[None, :, None]  # each row is an episode of one step
    with torch.random.fork_rng([x.device] if x.is_cuda else []), x.device, torch.enable_grad():
        torch.manual_seed(seed)
        # As wide as the table, as in the original GAIN: a wider G learns to copy its input and little else.
        gain = GAIN(1, torch.arange(x.shape[1]), window=0, hidden=max(8, x.shape[1]))
        exists = torch.ones_like(table, dtype=torch.bool)
        gain.calibrate(table, exists)
        parts = gain.prepare(table, exists)
        for rows in torch.randint(len(x), (steps, 128)):
            gain.update(*(part[..., rows] for part in parts))
        filled = low + width * gain.fill(table, exists)[0, :, 0]
    return torch.where(x.isnan(), filled.to(x.dtype), x)
