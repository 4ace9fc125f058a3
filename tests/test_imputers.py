"""The imputers: what each one computes, and the promises that all of them make to a learner."""

import numpy as np
import pytest
import torch
from torch import Tensor

import imputers
from reproduce import imputer_errors

GROUPS = torch.tensor([0, 0, 1, 1, 1])
every_imputer = pytest.mark.parametrize("name", imputers.NAMES)


def lossy(seed: int, episodes: int = 6, steps: int = 9, p: float = 0.4) -> tuple[Tensor, Tensor]:
    """Random walks of two seeds with lost records. As in a rollout, only some columns exist in the last row."""
    torch.manual_seed(seed)
    x = 3 + torch.randn(2, episodes, steps, 5).cumsum(2)
    exists = torch.ones_like(x, dtype=torch.bool)
    exists[:, :, -1, [1, 4]] = False
    lost = (torch.rand(2, episodes, steps, 2) < p)[..., GROUPS]
    return x.masked_fill(lost & exists, torch.nan), exists


def trained(name: str, x: Tensor, exists: Tensor, window: int = 1) -> torch.nn.Module:
    torch.manual_seed(0)
    imputer = imputers.make(name, len(x), GROUPS, window, 2)
    imputer.learn(x, exists)
    return imputer


def fill(imputer: torch.nn.Module, x: Tensor, exists: Tensor) -> Tensor:
    torch.manual_seed(1)
    return imputer.fill(x, exists)


@every_imputer
@pytest.mark.parametrize(("steps", "window"), [(1, 1), (2, 3), (14, 0)])
def test_arrived_values_come_back_and_every_hole_is_finite(name, steps, window):
    """Also at another episode length, when a whole episode is lost, and when nothing of a seed has ever arrived."""
    (old, old_exists), (x, exists) = lossy(0), lossy(1, steps=steps)
    old[1] = x[:, 0] = x[:, 1, :, :2] = torch.nan
    imputer = trained(name, old, old_exists, window)
    imputer.learn(x, exists)
    for completed in fill(imputer, x, exists), fill(trained(name, old, old_exists, window), x, exists):
        assert completed.isfinite().all()
        assert torch.equal(completed[~x.isnan()], x[~x.isnan()])


@every_imputer
def test_seeds_do_not_mix(name):
    x, exists = lossy(0)
    other = torch.stack([x[0], 100 * lossy(1, p=0.8)[0][1]])
    assert torch.equal(*(fill(trained(name, table, exists), table, exists)[0] for table in (x, other)))


@every_imputer
def test_episodes_do_not_mix(name):
    x, exists = lossy(0)
    imputer, other = trained(name, x, exists, window=2), 100 * lossy(1)[0]
    other[:, 1::2] = x[:, 1::2]
    assert torch.equal(*(fill(imputer, table, exists)[:, 1::2] for table in (x, other)))


@every_imputer
@pytest.mark.parametrize("junk", [1e6, torch.nan])
def test_cells_that_do_not_exist_do_not_matter(name, junk):
    x, exists = lossy(0)
    exists[:, 0, 3:6, :2] = False
    tables = x.masked_fill(~exists, 0), x.masked_fill(~exists, junk)
    first, second = (trained(name, table, exists) for table in tables)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert torch.equal(fill(first, tables[0], exists)[exists], fill(second, tables[1], exists)[exists])


@every_imputer
def test_the_state_dict_is_all_the_state(name):
    (x, exists), (later, _) = lossy(0), lossy(1)
    later[..., :2] = later[..., :2].nan_to_num()  # so that only the state remembers that these columns get lost
    original, restored = trained(name, x, exists), imputers.make(name, 2, GROUPS, 1, 2)
    restored.load_state_dict(original.state_dict())
    for imputer in original, restored:
        torch.manual_seed(2)
        imputer.learn(later, exists)
    assert torch.equal(fill(original, x, exists), fill(restored, x, exists))


@pytest.mark.parametrize("name", imputers.NAMES[1:])
def test_nothing_waits_for_the_host(name):
    """Meta tensors have no values, so reading one, or a shape that depends on one, raises. A CUDA graph allows neither."""
    x, exists = (part.to("meta") for part in lossy(0))
    imputer = imputers.make(name, 2, GROUPS).to("meta")
    for module in imputer.modules():  # .to() moves only buffers
        for key, value in vars(module).items():
            if isinstance(value, Tensor):
                setattr(module, key, value.to("meta"))
            elif key in ("params", "constants"):
                value[:] = [part.detach().to("meta").requires_grad_(key == "params") for part in value]
    with torch.device("meta"):
        imputer.learn(x, exists)
        assert imputer.fill(x, exists).shape == x.shape


def test_token_mean_and_random_follow_their_definitions():
    x, exists = lossy(0, episodes=300)
    seen, holes = x.where(exists, torch.nan).numpy(), x.isnan()
    mean, low, high = (torch.tensor(f(seen, (1, 2), keepdims=True)) for f in (np.nanmean, np.nanmin, np.nanmax))
    token, average, random = (fill(trained(name, x, exists), x, exists) for name in ("token", "mean", "random"))
    assert (token[holes] == -1).all()
    torch.testing.assert_close(average[holes], mean.expand_as(x)[holes], rtol=1e-4, atol=0)
    draws = ((random - low) / (high - low))[holes].sort().values
    torch.testing.assert_close(draws, torch.linspace(0, 1, len(draws)), rtol=0, atol=0.02)  # the quantiles of U(0, 1)


@pytest.mark.parametrize("name", ["interpolate", "residual"])
def test_interpolate_and_an_untrained_residual_are_numpy_interp(name):
    x, exists = lossy(0)
    x[torch.rand(x.shape) < 0.2] = torch.nan  # columns of one record need not be lost together
    x[0, 0, :, 0] = torch.nan
    imputer = imputers.make(name, 2, GROUPS, steps=1)
    imputer.moments.learn(x.where(exists, torch.nan).flatten(1, 2))
    completed, seen = imputer.fill(x, exists), x.where(exists, torch.nan).numpy()
    for s, e, c in np.ndindex(2, 6, 5):
        (times,), (holes,) = np.nonzero(~np.isnan(seen[s, e, :, c])), np.nonzero(x[s, e, :, c].isnan().numpy())
        expected = np.interp(holes, times, seen[s, e, times, c]) if len(times) else np.nanmean(seen[s, :, :, c])
        np.testing.assert_allclose(completed[s, e, holes, c], expected, atol=1e-5)


def test_a_hidden_record_looks_exactly_like_a_lost_one():
    """Otherwise the network could read its answer from its input. Column 4 is never lost, so it is never hidden."""
    x, exists = lossy(0, p=0.5)
    x[..., 4] = torch.randn(x.shape[:3])
    imputer = trained("residual", x, exists, window=2)
    whole = imputer.view(x, exists)
    blinded, values, hidden = imputer.hide(whole, 9, 60)
    assert hidden.any(1).all() and not hidden[:, 4].any()
    widened = 0
    for s, b in np.ndindex(2, 60):
        c = int(hidden[s, :, b].nonzero()[0])
        row = int((whole.values[s, 2, c] == values[s, c, b]).nonzero())
        (e, t), columns = divmod(row, 9), (GROUPS == GROUPS[c]) & (torch.arange(5) < 4)
        lost = x.clone()
        for k in columns.nonzero().flatten():  # really lose every step between the two ends that the network is shown
            before, after = blinded.distances[:, s, k, b].clamp(max=9).long().tolist()
            lost[s, e, max(0, t - before + 1) : t + after, k] = torch.nan
        real = imputer.view(lost, exists)
        assert all(torch.equal(real[k][s, ..., row], blinded[k][s, ..., b]) for k in (0, 1))
        assert all(torch.equal(real[k][:, s, :, row], blinded[k][:, s, :, b]) for k in (2, 3))
        widened += bool((blinded.distances[:, s, c, b] > whole.distances[:, s, c, row]).any())
    assert 0 < widened < 60


@pytest.mark.parametrize("lose", [[2, 3, 4], [3]], ids=["record", "one_column"])
def test_residual_learns_what_no_line_can(lose):
    """Column 3 is white noise on a scale of 100, but the other agent, which loses nothing, held it one step earlier."""
    torch.manual_seed(0)
    truth = 100 * torch.randn(1, 820, 10, 5)
    truth[..., 3] = truth[..., 0].roll(1, 2)
    x, exists = truth.clone(), torch.ones_like(truth, dtype=torch.bool)
    x[..., lose] = x[..., lose].masked_fill(torch.rand(1, 820, 10, 1) < 0.5, torch.nan)
    imputer = imputers.make("residual", 1, GROUPS, steps=2)
    for rollout in x[:, 20:].split(40, 1):
        imputer.learn(rollout, exists[:, :40])
    errors = (imputer.fill(x[:, :20], exists[:, :20]) - truth[:, :20])[:, :, 1:, 3]
    assert errors[x[:, :20, 1:, 3].isnan()].square().mean().sqrt() < 25


def test_an_unknown_name_lists_the_choices():
    with pytest.raises(ValueError, match="residual"):
        imputers.make("median", 1, GROUPS)


def test_the_comparison_prints_every_imputer_and_draws(tmp_path, capsys):
    figure = tmp_path / "picture.png"
    imputer_errors.compare(
        imputer_errors.Args(("speaker_listener",), p_missing=(), train_episodes=10, eval_episodes=5, figure=figure)
    )
    rows = [row.strip("| ").split(" | ") for row in capsys.readouterr().out.splitlines() if row.startswith("| ")][1:]
    errors = {name: [float(x) for x in cell.split(" / ")] for name, cell, *_ in rows}
    assert len(errors) == len(imputers.NAMES) + 4 and figure.read_bytes().startswith(b"\x89PNG")
    assert errors["interpolate"][0] < errors["mean"][0] < errors["token"][0]


@pytest.mark.parametrize(
    "flags", [{"p_missing": (20,)}, {"burst_length": (0.5,)}, {"train_episodes": 0}, {"run_dir": "no_such_run"}], ids=str
)
def test_the_comparison_refuses_bad_flags(flags):
    with pytest.raises(ValueError, match="--p-missing|--burst-length|--train-episodes|checkpoint.pt"):
        imputer_errors.compare(imputer_errors.Args(**flags))
