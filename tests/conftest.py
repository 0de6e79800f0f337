import os

import pytest
import torch

from replay import errors

os.environ.setdefault("WANDB_MODE", "offline")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


@pytest.fixture(autouse=True)
def fresh_process_state():
    """Every test starts from the same seed and sees its own warnings, whatever ran before it."""
    torch.manual_seed(0)
    errors._already_warned.clear()
