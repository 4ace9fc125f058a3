"""Every test starts from the same random state, on one thread, and leaves torch's global settings as it found them."""

from collections.abc import Iterator

import pytest
import torch

import envs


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
    """Five steps in place of 25. It saves time where the episodes do not matter."""
    monkeypatch.setattr(envs, "EPISODE_LENGTH", 5)
