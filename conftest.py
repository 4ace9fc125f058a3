"""Every test starts from the same random state, on one thread, and leaves torch's global settings as it found them."""

import gc
from collections.abc import Iterator
from functools import partial

import pytest
import torch

import envs
import gain


def pytest_collection_finish() -> None:
    gc.freeze()  # the collector need not search all of torch's objects for garbage again and again


@pytest.fixture(autouse=True)
def fresh_torch() -> Iterator[None]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    yield
    torch.set_default_device(None)  # runlog.cli sets these three for the whole process
    torch.set_flush_denormal(False)
    torch.set_float32_matmul_precision("highest")


@pytest.fixture
def short_episodes(monkeypatch: pytest.MonkeyPatch) -> None:
    """Five steps in place of 25, and a small GAIN. It saves time where neither matters."""
    monkeypatch.setattr(envs, "EPISODE_LENGTH", 5)
    monkeypatch.setattr(gain, "GAIN", partial(gain.GAIN, hidden=8, refresh=25))
