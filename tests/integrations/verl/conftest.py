"""These tests need verl, which has an environment of its own: `make test-verl`."""

import os
from importlib.util import find_spec

import pytest
import torch.distributed as dist

if find_spec("verl") is None:
    collect_ignore_glob = ["test_*.py"]
else:
    os.environ.update(VERL_USE_EXTERNAL_MODULES="tests.integrations.verl.cpu_platform", VERL_PLATFORM="cpu")


@pytest.fixture(scope="session", autouse=True)
def one_rank(tmp_path_factory):
    os.environ.update(RANK="0", WORLD_SIZE="1", GLOO_SOCKET_IFNAME="lo")
    dist.init_process_group("gloo", (tmp_path_factory.mktemp("group") / "store").as_uri(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
