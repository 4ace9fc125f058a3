"""Filling a user's own data: gain.impute_table and imputers.fill_episodes."""

import math
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import gain
import imputers

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"


def rmse(filled, truth, holes):
    return np.sqrt(np.mean((np.asarray(filled) - truth)[holes] ** 2))


@pytest.mark.skipif(not DATA.is_dir(), reason="the reference data is not at ../shared/data")
@pytest.mark.parametrize("name, limit", [("spambase", 0.055), ("letter", 0.12)])
def test_a_tenth_of_the_training_already_beats_the_means_on_the_gain_paper_s_tables(name, limit):
    x = np.loadtxt(DATA / f"uci-{name}.csv", delimiter=",", skiprows=1)
    holes = np.random.default_rng(0).random(x.shape) < 0.2
    table, width = np.where(holes, np.nan, x), np.ptp(x, axis=0)
    error = rmse(gain.impute_table(table, steps=200) / width, x / width, holes)
    assert error < limit and error < rmse(np.nanmean(table, 0) / width, x / width, holes)


@pytest.mark.parametrize("classes, scale, together", [(3, 1, True), (7, 1000, False)])
def test_every_class_of_a_one_hot_code_is_recovered(classes, scale, together):
    random = np.random.default_rng(0)
    label = random.integers(classes, size=1000)
    holes = np.broadcast_to(random.random((1000, 1 if together else classes)) < 0.3, (1000, classes))
    clues = scale * (label[:, None] + 0.1 * random.normal(size=(1000, 4)))
    code = gain.impute_table(np.hstack([clues, np.where(holes, np.nan, np.eye(classes)[label])]), steps=200)[:, 4:]
    assert set(code.ravel()) == {0, 1} and (code.sum(1) == 1).all()
    assert min(code[(label == k) & holes[:, k], k].mean() for k in range(classes)) > 0.9


def test_a_class_that_the_generator_has_ruled_out_still_has_a_gradient():
    imputer = gain.TableGAIN(torch.tensor([[1.0, 1.0], [0.0, 0.5], [0.0, 0.0]]))  # only the first column is binary
    logits = torch.full((1, 2, 1), -12.0, requires_grad=True)
    ones = torch.ones(1, 2, 1)
    imputer.mismatch(gain.Windows(ones, ones, 0 * ones), logits.sigmoid()).backward()
    assert logits.grad.flatten().tolist() == pytest.approx([-1, 0], abs=1e-3)


def test_only_exclusive_neighbours_count_as_a_one_hot_code():
    nan = math.nan
    table = torch.tensor([[0.5, 1, 0, 0, 1, 0, 1, 0], [1, 0, 1, 0, 0, 1, 1, 0], [0, 0, nan, 1, 1, 0, 0, 0]])
    assert gain.one_hot_codes(table) == [slice(1, 4), slice(4, 6)]


def test_a_code_is_found_even_if_no_row_of_it_is_complete():
    code = torch.eye(10)[torch.randint(10, (2000,))]
    holes = (torch.rand(2000, 10) < 0.5) | torch.eye(10, dtype=torch.bool).repeat(200, 1)
    assert gain.one_hot_codes(code.masked_fill(holes, math.nan)) == [slice(0, 10)]
    rare_flags = code * (torch.rand(2000, 1) < 0.3)  # most rows have no 1 at all
    assert gain.one_hot_codes(rare_flags.masked_fill(holes, math.nan)) == []


def test_a_table_comes_back_of_its_own_kind_and_leaves_the_caller_alone():
    x = np.random.default_rng(0).random((30, 3)) + [0, 0, 1.7e9]
    x[::4, 0] = x[1::4, 2] = np.nan
    before, state = x.copy(), torch.get_rng_state()
    with torch.inference_mode():
        filled = gain.impute_table(x, steps=3)
    assert type(filled) is np.ndarray and filled.dtype == np.float64 and (np.abs(filled - np.nanmean(x, 0)) < 1).all()
    np.testing.assert_equal((x, filled[~np.isnan(x)]), (before, before[~np.isnan(x)]))
    np.testing.assert_equal(gain.impute_table(np.ma.array(np.nan_to_num(x), mask=np.isnan(x)), steps=3), filled)
    assert torch.equal(gain.impute_table(torch.tensor(x), steps=3), torch.tensor(filled))
    assert gain.impute_table(torch.tensor(x).float(), steps=1).dtype == torch.float32
    assert torch.equal(state, torch.get_rng_state())

    frame = pd.DataFrame(x, index=range(60, 0, -2), columns=["a", "b", "time"]).astype({"a": "float32"})
    frame["count"] = pd.array([None, *range(29)], "Int64")
    frame["flag"] = pd.array([True, False, None] * 10, "boolean")
    frame["name"] = "x"
    done = gain.impute_table(frame, steps=3)
    assert not done.isna().any().any() and frame.isna().any().any() and done.dtypes.equals(frame.dtypes)
    pd.testing.assert_frame_equal(done.mask(frame.isna()), frame)
    with pytest.raises(ValueError, match="'name' has holes"):
        gain.impute_table(frame.assign(name=["x", None] * 15))


@pytest.mark.parametrize(
    "x", [torch.ones(3), torch.ones(2, 2).int(), torch.tensor([[1, math.inf]]), np.array([[1, math.nan]]), [[1.0]]]
)
def test_impute_table_refuses_what_it_cannot_fill(x):
    with pytest.raises(ValueError):
        gain.impute_table(x)


def test_a_log_is_filled_within_its_episodes_whatever_their_lengths():
    nan = math.nan
    log = [np.array([[1e9, 1], [nan, nan], [nan, 3], [1e9 + 3, nan]]), np.array([[nan, 8], [1e9, nan]])]
    expected = [[[1e9, 1], [1e9 + 1, 2], [1e9 + 2, 3], [1e9 + 3, 3]], [[1e9, 8], [1e9, 8]]]
    for filled, right in zip(imputers.fill_episodes(log, "interpolate"), expected, strict=True):
        np.testing.assert_allclose(filled, right, rtol=0, atol=1e-4)
    assert imputers.fill_episodes(log, "token")[1].tolist() == [[-1, 8], [1e9, -1]]
    for name in imputers.NAMES:
        x = torch.tensor(log[0]).float()[None]
        filled = imputers.fill_episodes(x, name, steps=4)
        assert filled.dtype == x.dtype and filled.isfinite().all() and torch.equal(filled[~x.isnan()], x[~x.isnan()])
    for bad, message in (log[0], "episodes by steps by columns"), ([log[0], np.ones((2, 3))], "same columns"):
        with pytest.raises(ValueError, match=message):
            imputers.fill_episodes(bad)


def test_the_examples_in_the_docs_run_as_written():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "imputers.md").read_text(), re.DOTALL)
    assert len(examples) == 2
    log, table = {}, {}
    exec(examples[0], log)
    holes = np.isnan(log["log"])
    by_line = imputers.fill_episodes(log["log"], "interpolate")
    assert rmse(log["filled"], log["truth"], holes) < 0.5 * rmse(by_line, log["truth"], holes)
    exec(examples[1], table)
    assert not table["filled"].isna().any().any()
