"""GAIN (Yoon et al., 2018) as the IA-MARL paper uses it: fill the holes of a sequence of rows.

A generator G proposes a value for every entry. A discriminator D tries to tell the records that G made up from those
that arrived. G learns to reproduce what arrived, and to fool D about the rest. Equation numbers are IA-MARL's:

    Eq. 6   L_M = sum_k m_k (x_bar_k - x_k)^2         reconstruction_loss
    Eq. 7   X_t = (tau_{t-1}, tau_t, tau_{t+1})       windows
    Eq. 8   X_bar = G(M * X, M, (1 - M) * Z)          GAIN.generate        proposes a value for every entry
    Eq. 9   X_hat = M * X + (1 - M) * X_bar           complete             keeps every entry that did arrive
    Eq. 10  M_hat = D(X_hat, B * M + 0.5 (1 - B))     GAIN.discriminate    guesses which records arrived
    Eq. 11  L_D                                       discriminator_loss
    Eq. 12  L_G                                       generator_loss, GAIN.update
    Alg. 1  one step on D, then one on G              GAIN.update

The last part of this file is not the paper's: `impute_table` applies GAIN to a table of your own.
Shapes: S seeds, E episodes, T steps, C columns; a window has F entries in R records, and a batch has B windows.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, NamedTuple, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import envs
import stacked
from envs import UserError

HIDING = 0.15  # what the default recipe passes to GAIN; the paper has 0


class Imputer(Protocol):
    """What fills the holes. To write one, give an nn.Module these two methods, and return it from ia_marl.make_imputer.

    `x` holds whole episodes with NaN in every hole. `exists` is False where there was never a value to lose (after an
    agent has left, say): such a cell is neither data nor a hole.

    - Keep seeds apart: nothing of x[0] may reach the result for x[1]. The networks of stacked.py see to that.
    - Keep what you learn in buffers of a fixed shape, changed in place, and checkpoints will hold it.

    docs/extending.md has an example, and imputers.py has five more.
    """

    def learn(self, x: Annotated[Tensor, "S E T C"], exists: Annotated[Tensor, "S E T C"]) -> None:
        """Learn from new episodes. Each is shown once."""

    def fill(self, x: Annotated[Tensor, "S E T C"], exists: Annotated[Tensor, "S E T C"]) -> Annotated[Tensor, "S E T C"]:
        """Return x with a number in every hole, and every other value as it was."""


def check_imputer(imputer: Imputer, seeds: int, groups: Annotated[Tensor, "C"]) -> None:
    """Try a spare imputer on made-up episodes, and refuse it if it breaks the promise of `fill`."""
    lost = torch.rand(seeds, 5, 26, int(groups.max()) + 1) < 0.5
    x = torch.rand(seeds, 5, 26, len(groups)).masked_fill(lost[..., groups], torch.nan)
    exists = torch.ones_like(x, dtype=torch.bool)
    imputer.learn(x.clone(), exists)
    filled = imputer.fill(x.clone(), exists)
    if filled.shape != x.shape or not filled.isfinite().all() or not ((filled == x) | x.isnan()).all():
        raise UserError("The imputer's fill() must return a number for every hole, and every other value as it was.")


def windows(x: Annotated[Tensor, "S E T C"], reach: int) -> Annotated[Tensor, "S (2*reach+1)*C E*T"]:
    """Eq. 7: steps t - reach to t + reach as one sample. Beyond its own episode's ends a window holds zeros."""
    T = x.shape[2]
    by_column = x.permute(0, 3, 1, 2)  # (S, C, E, T)
    padded = F.pad(by_column, (reach, reach))  # (S, C, E, T + 2 reach)
    shifted = [padded[..., start : start + T] for start in range(2 * reach + 1)]
    return torch.cat(shifted, 1).flatten(2)


class Windows(NamedTuple):
    """A batch as GAIN sees it. An entry that never existed is 0 in all three."""

    data: Annotated[Tensor, "S F B"]  # M * X, on the [0, 1] scale of G's sigmoid
    mask: Annotated[Tensor, "S F B"]  # M: 1 where a value arrived
    holes: Annotated[Tensor, "S F B"]  # 1 - M: 1 where a value was lost

    def without(self, entries: Annotated[Tensor, "S F B"]) -> Windows:
        """The same batch, had it also lost the `entries` that are 1."""
        hidden = entries * self.mask
        mask = self.mask - hidden
        return Windows(self.data * mask, mask, self.holes + hidden)


class Ranges(nn.Module):
    """The least and greatest value that has arrived so far, for each seed and column."""

    def __init__(self, seeds: int, columns: int) -> None:
        super().__init__()
        self.least = nn.Buffer(torch.full((seeds, 1, 1, columns), torch.inf))
        self.greatest = nn.Buffer(torch.full((seeds, 1, 1, columns), -torch.inf))

    def learn(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> None:
        arrived = exists & ~x.isnan()
        self.least.clamp_(max=x.where(arrived, torch.inf).amin((1, 2), keepdim=True))
        self.greatest.clamp_(min=x.where(arrived, -torch.inf).amax((1, 2), keepdim=True))

    def forward(self) -> tuple[Tensor, Tensor]:
        """Each column's low end and width; both are 0 until a value has arrived."""
        low = self.least.nan_to_num(posinf=0)
        width = (self.greatest - self.least).clamp(min=0)
        return low, width


def complete(batch: Windows, proposal: Annotated[Tensor, "S F B"]) -> Annotated[Tensor, "S F B"]:
    """Eq. 9: what arrived, and G's proposal in the holes."""
    return batch.data + batch.holes * proposal


def reconstruction_loss(batch: Windows, proposal: Annotated[Tensor, "S F B"]) -> Annotated[Tensor, "S"]:
    """Eq. 6: the squared error on the values that arrived. Nobody knows the truth of the others."""
    return (batch.mask * (proposal - batch.data).square()).sum(1).mean(1)


def discriminator_loss(logits: Annotated[Tensor, "S R B"], arrived: Tensor, judged: Tensor) -> Annotated[Tensor, "S"]:
    """Eq. 11: -(m log m_hat + (1 - m) log(1 - m_hat)). Only records with b = 0 are `judged`: the hint gave the others away."""
    cross_entropy = F.binary_cross_entropy_with_logits(logits, arrived, reduction="none")
    return (cross_entropy * judged).sum(1).mean(1)


def generator_loss(logits: Annotated[Tensor, "S R B"], arrived: Tensor, judged: Tensor) -> Annotated[Tensor, "S"]:
    """Eq. 12's first term: -(1 - m) log m_hat. It is small when D takes the records that G made up for real ones."""
    log_m_hat = F.logsigmoid(logits)
    return -(log_m_hat * (1 - arrived) * judged).sum(1).mean(1)


class GAIN(nn.Module):
    """One generator and one discriminator per seed. The defaults are those of the paper's Appendix A."""

    def __init__(
        self,
        seeds: int,
        groups: Annotated[Tensor, "C"],  # columns that are lost together, one agent's record, share a number
        window: int = 1,  # t' of the paper's footnote 2; 0 treats every row alone
        steps: int = 1,  # runs of Algorithm 1 on each refresh; the paper does not say
        refresh: int = 5,  # episodes in D_GAIN, which is emptied after each training
        hidden: int = 128,
        hint_probability: float = 0.5,  # p_h
        alpha: float = 100.0,  # alpha_G, the weight of Eq. 6 within Eq. 12
        adversarial: bool = True,  # False leaves only Eq. 6
        hiding: float = 0.0,  # ours, not the paper's: see `hide`
    ) -> None:
        super().__init__()
        self.window = window
        self.steps = steps
        self.refresh = refresh
        self.hint_probability = hint_probability
        self.alpha = alpha
        self.adversarial = adversarial
        self.hiding = hiding

        # member[r, f] is 1 if entry f of a window belongs to its record r: one agent at one of the window's steps.
        # So `member @ x` sums x over each record, and `member.T @ y` copies a record's y to each of its entries.
        in_one_step = F.one_hot(groups).T.float()  # (agents, C)
        self.member = torch.block_diag(*[in_one_step] * (2 * window + 1))  # (R, F)
        records, entries = self.member.shape

        self.ranges = Ranges(seeds, len(groups))
        self.moments = stacked.Moments(seeds, len(groups))
        self.centre = nn.Buffer(torch.zeros(seeds, entries, 1))  # each entry's mean, on the [0, 1] scale

        self.generator = stacked.MLP(seeds, [2 * entries, hidden, hidden, entries])  # reads X and M
        self.discriminator = stacked.MLP(seeds, [entries + records, hidden, hidden, records])  # reads X_hat and H
        self.generator_adam = stacked.Adam(self.generator, 1e-3)
        self.discriminator_adam = stacked.Adam(self.discriminator, 1e-3)

    def calibrate(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> None:
        """Learn the columns' ranges and means, from values that arrived and no others."""
        self.ranges.learn(x, exists)
        self.moments.learn(x.where(exists, torch.nan).flatten(1, 2))
        low, width = self.ranges()  # (S, 1, 1, C)
        mean, _ = self.moments()  # (S, 1, C)
        scaled_mean = (mean - low[:, 0]) / (width[:, 0] + 1e-6)
        self.centre.copy_(scaled_mean.mT.repeat(1, 2 * self.window + 1, 1))

    def prepare(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> Windows:
        """Scale to [0, 1], and cut into windows. No NaN gets past this door: 0 * NaN would still be NaN."""
        low, width = self.ranges()
        arrived = exists & ~x.isnan()
        lost = exists & ~arrived
        scaled = ((x - low) / (width + 1e-6)).where(arrived, 0)
        return Windows(
            data=windows(scaled.float(), self.window),
            mask=windows(arrived.float(), self.window),
            holes=windows(lost.float(), self.window),
        )

    def generate(self, batch: Windows, frozen: bool) -> Annotated[Tensor, "S F B"]:
        """Eq. 8: X_bar. With `frozen`, G's weights get no gradient."""
        noise = 0.01 * torch.rand_like(batch.data)  # Z, at the scale that GAIN's authors use
        # Eq. 6 rewards G for copying its input. Centring that input makes a copied hole the column's mean;
        # uncentred it would be the column's minimum.
        shown = batch.mask * (batch.data - self.centre)
        shown.addcmul_(batch.holes, noise)  # + (1 - M) * Z
        return self.generator(torch.cat([shown, batch.mask], 1), frozen).sigmoid()

    def hide(self, batch: Windows) -> Windows:
        """The batch as if a further share, `hiding`, of its records had been lost.

        In the paper, Eq. 6 scores G only on values that it was shown. Copying them is then all that it needs, and the
        longer it trains, the more its holes fall back to the column's mean. A record that is hidden from G, and still
        scored, can be got right only by inferring it from the others, which is the very job that we want done.
        """
        if self.hiding == 0:
            return batch
        S, _, B = batch.data.shape
        chosen = torch.rand(S, len(self.member), B, device=batch.data.device) < self.hiding  # (S, R, B)
        return batch.without(self.member.T @ chosen.float())

    def discriminate(self, batch: Windows, completed: Tensor, frozen: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Eq. 10. For each record, (S, R, B): the logit of m_hat, the true m, and whether D is judged on it."""
        holes_in_record = self.member @ batch.holes
        arrived = (holes_in_record == 0).float()
        exists = self.member @ (batch.mask + batch.holes) > 0

        # One b for each agent and step: a b for each entry would give nearly every record away.
        b = (torch.rand_like(arrived) < self.hint_probability).float()
        hint = b * arrived + 0.5 * (1 - b)

        logits = self.discriminator(torch.cat([completed, hint], 1), frozen)
        judged = (1 - b) * exists  # a record beyond the episode's edge is no test of D
        return logits, arrived, judged

    def mismatch(self, batch: Windows, proposal: Annotated[Tensor, "S F B"]) -> Annotated[Tensor, "S"]:
        """Eq. 6. TableGAIN, below, has another measure for columns of 0 and 1."""
        return reconstruction_loss(batch, proposal)

    def update(self, batch: Windows) -> None:
        """Algorithm 1. Z and H are drawn afresh for each of its two halves."""
        # Lines 1 to 4: D learns to spot the records that G made up.
        if self.adversarial:
            completed = complete(batch, self.generate(batch, frozen=True))
            logits, arrived, judged = self.discriminate(batch, completed, frozen=False)
            self.discriminator_adam.step(discriminator_loss(logits, arrived, judged))

        # Lines 5 to 8: G learns to reproduce what arrived, and to fool D (Eq. 12).
        proposal = self.generate(self.hide(batch), frozen=False)
        completed = complete(batch, proposal)
        loss = self.alpha * self.mismatch(batch, proposal)
        if self.adversarial:
            logits, arrived, judged = self.discriminate(batch, completed, frozen=True)
            loss = loss + generator_loss(logits, arrived, judged)
        self.generator_adam.step(loss)

    def learn(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> None:
        """Train on each five new episodes and then forget them, so that GAIN follows the current policy."""
        self.calibrate(x, exists)
        data, mask, holes = self.prepare(x, exists)
        batch_size = self.refresh * x.shape[2]
        with envs.without_default_device():
            for start in range(0, data.shape[2], batch_size):
                chunk = slice(start, start + batch_size)
                for _ in range(self.steps):
                    self.update(Windows(data[..., chunk], mask[..., chunk], holes[..., chunk]))

    def fill(self, x: Annotated[Tensor, "S E T C"], exists: Tensor) -> Annotated[Tensor, "S E T C"]:
        """Eq. 9, in the data's own units. Each lost value comes from the middle of its own window."""
        proposal = self.generate(self.prepare(x, exists), frozen=True)  # (S, F, E * T)
        by_step = proposal.chunk(2 * self.window + 1, 1)
        middle = by_step[self.window].mT.reshape(x.shape)
        low, width = self.ranges()
        return torch.where(x.isnan(), low + width * middle, x)


# GAIN on any table


class TableGAIN(GAIN):
    """GAIN for unrelated rows, as one seed's episodes of one step. It sees them many times, and is shown them better."""

    def __init__(self, table: Annotated[Tensor, "rows C"]) -> None:
        super().__init__(1, columns_lost_together(table), window=0, hiding=0.1)
        x = table[None, :, None]
        exists = torch.ones_like(x, dtype=torch.bool)
        self.calibrate(x, exists)
        self.rows = self.prepare(x, exists)
        self.deviation = self.moments()[1].mT.clamp(min=0.02)  # (1, C, 1)
        self.is_binary = binary_columns(table)[:, None]  # (C, 1)
        self.generator.constants[-1].copy_(self.centre.logit(eps=1e-3))  # G starts at the columns' means

    def generate(self, batch: Windows, frozen: bool) -> Tensor:
        """One outlier squeezes the rest of its column into a corner of [0, 1], so G reads deviations from the mean."""
        standardised = self.centre + ((batch.data - self.centre) / self.deviation).clamp(-4, 4)
        return super().generate(batch._replace(data=standardised), frozen)

    def hide(self, batch: Windows) -> Windows:
        """Also hide what other rows have lost, so that G practises on the holes that this table really has."""
        others = torch.randint(self.rows.holes.shape[2], batch.holes.shape[2:])
        return super().hide(batch).without(self.rows.holes[..., others])

    def mismatch(self, batch: Windows, proposal: Tensor) -> Tensor:
        """Cross-entropy for 0/1 columns, as GAIN's authors have it. Squared error has no slope where a sigmoid is
        near 0, so G would never learn a rare class."""
        squared = (proposal - batch.data).square()
        cross_entropy = F.binary_cross_entropy(proposal, batch.data, reduction="none")
        return (batch.mask * torch.where(self.is_binary, cross_entropy, squared)).sum(1).mean(1)

    def fit(self, steps: int) -> None:
        for step in range(steps):
            self.generator_adam.learning_rate = 0.005 * (1 - step / steps)
            chosen = torch.randint(self.rows.data.shape[2], (256,))
            self.update(Windows(*(part[..., chosen] for part in self.rows)))


def columns_lost_together(x: Annotated[Tensor, "... C"]) -> Annotated[Tensor, "C"]:
    """A group for each column: those with their holes in the very same places share one."""
    _, groups = x.isnan().flatten(0, -2).unique(dim=1, return_inverse=True)
    return groups


def binary_columns(table: Annotated[Tensor, "rows C"]) -> Annotated[Tensor, "C"]:
    return ((table == 0) | (table == 1) | table.isnan()).all(0)


def always_has_a_one(columns: Annotated[Tensor, "rows K"]) -> bool:
    """Of 0/1 columns that never hold two 1s in a row: is there no row without any?"""
    complete_rows = columns[~columns.isnan().any(1)]
    if (complete_rows.sum(1) == 0).any():
        return False
    if len(complete_rows) >= 100:
        return True
    # So few complete rows could all have a 1 by chance. The columns' shares of 1s must also add up to 1, within three
    # standard errors.
    rows_seen = (~columns.isnan()).sum(0).min()
    return bool(columns.nanmean(0).sum() > 1 - 3 / rows_seen.sqrt())


def one_hot_codes(table: Annotated[Tensor, "rows C"]) -> list[slice]:
    """The runs of neighbouring 0/1 columns that hold exactly one 1 in every row, as far as the holes let us see."""
    is_binary = binary_columns(table).tolist()
    codes = []
    start = 0
    while start < len(is_binary):
        stop = start
        while stop < len(is_binary) and is_binary[stop] and table[:, start : stop + 1].nansum(1).max() == 1:
            stop += 1
        if stop - start >= 2 and always_has_a_one(table[:, start:stop]):
            codes.append(slice(start, stop))
            start = stop
        else:
            start += 1
    return codes


def choose_categories(table: Annotated[Tensor, "rows C"], filled: Annotated[Tensor, "rows C"]) -> Tensor:
    """G proposes 0.9 where it means 1. Give a column of two values one of them, and a one-hot code a single 1."""
    chosen = torch.where(binary_columns(table), filled.round(), filled)
    for code in one_hot_codes(table):
        likeliest = (2 * table[:, code] - 0.5).where(~table[:, code].isnan(), filled[:, code]).argmax(1)
        chosen[:, code] = F.one_hot(likeliest, code.stop - code.start)
    return chosen


@contextmanager
def own_torch_state(device: torch.device, seed: int) -> Iterator[None]:
    """Work on `device` in float32, with gradients, a seed and one thread. Afterwards torch is as it was."""
    threads, dtype = torch.get_num_threads(), torch.get_default_dtype()
    gpus = list(range(max(1, torch.cuda.device_count()))) if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), device, torch.inference_mode(False), torch.enable_grad():
        if gpus:
            torch.manual_seed(seed)
        else:  # torch.manual_seed would reseed the caller's GPUs too
            torch.default_generator.manual_seed(seed)
        torch.set_num_threads(threads if os.environ.get("OMP_NUM_THREADS") else 1)
        torch.set_default_dtype(torch.float32)
        try:
            yield
        finally:
            torch.set_default_dtype(dtype)
            torch.set_num_threads(threads)


def as_float64(x: Any, axes: str) -> Tensor:
    """A checked copy of a float tensor or NumPy array, whose `axes` are named as in "rows by columns"."""
    if isinstance(x, np.ndarray) and x.dtype.kind == "f":
        x = torch.from_numpy(np.ma.filled(x, np.nan).astype(np.float64))
    if not isinstance(x, Tensor) or x.ndim != len(axes.split(" by ")) or not x.is_floating_point() or x.numel() == 0:
        raise ValueError(f"Give a non-empty array or tensor of floats, {axes}, with NaN in the holes.")
    if x.isinf().any():
        raise ValueError("The data hold an infinite value, which cannot be scaled. Replace it with NaN.")
    if empty := x.isnan().flatten(0, -2).all(0).nonzero().flatten().tolist():
        raise ValueError(f"Columns {empty} (counted from 0) hold no value to learn from. Drop them.")
    return x.detach().double()


def unit_scale(x: Annotated[Tensor, "... C"]) -> tuple[Tensor, Tensor]:
    """Each column's least value and width. Scaling by them in float64 lets timestamps keep their detail in float32."""
    low = x.nan_to_num(torch.inf).flatten(0, -2).amin(0)
    high = x.nan_to_num(-torch.inf).flatten(0, -2).amax(0)
    return low, high - low


def with_holes_filled(original: Any, filled: Tensor) -> Any:
    """A copy of the caller's tensor or array, of its own kind and type, in which only the holes have changed."""
    if isinstance(original, Tensor):
        return torch.where(original.isnan(), filled.to(original.dtype), original.detach())
    values = np.ma.filled(original, np.nan)
    return np.where(np.isnan(values), filled.numpy(force=True).astype(original.dtype), values)


def impute_table(x: Any, seed: int = 0, steps: int = 2000) -> Any:
    """Return a copy of a table, rows by columns, with its NaN holes filled by GAIN.

    `x` is a float tensor, a float NumPy array or a pandas DataFrame, and so is the result.
    """
    if steps < 1:
        raise ValueError(f"`steps` must be above 0, not {steps}.")
    if hasattr(x, "select_dtypes"):
        return impute_frame(x, seed, steps)
    values = as_float64(x, "rows by columns")
    if not values.isnan().any():
        return with_holes_filled(x, values)
    low, width = unit_scale(values)
    with own_torch_state(values.device, seed):
        table = ((values - low) / width.where(width > 0, 1)).float()
        gain = TableGAIN(table)
        gain.fit(steps)
        as_episodes = table[None, :, None]
        filled = gain.fill(as_episodes, torch.ones_like(as_episodes, dtype=torch.bool))[0, :, 0]
        filled = choose_categories(table, filled)
    return with_holes_filled(x, low + width * filled)


def impute_frame(frame: Any, seed: int, steps: int) -> Any:
    """Fill a DataFrame's columns of numbers and truth values. Each keeps its type, and other columns stay as they are."""
    result = frame.copy()
    numeric = []
    for k, (name, column) in enumerate(frame.items()):
        if column.isna().all():
            raise ValueError(f"The column {name!r} holds no value to learn from. Drop it.")
        if column.dropna().infer_objects().dtype.kind in "biuf":
            numeric.append(k)
        elif column.isna().any():
            raise ValueError(f"The column {name!r} has holes, but not numbers. Give it as numbers, or one-hot.")
    if not numeric:
        raise ValueError("The table has no column of numbers.")

    columns = [frame.iloc[:, k].to_numpy(dtype=float, na_value=np.nan) for k in numeric]
    filled = impute_table(np.stack(columns, 1), seed, steps)
    for k, values in zip(numeric, filled.T, strict=True):
        column = frame.iloc[:, k]
        holes = np.flatnonzero(column.isna())
        kind = column.dropna().infer_objects().dtype.kind
        if kind == "f":
            result.iloc[holes, k] = values[holes].astype(getattr(column.dtype, "numpy_dtype", column.dtype))
        else:
            result.iloc[holes, k] = values[holes].round().astype(bool if kind == "b" else int)
    return result
