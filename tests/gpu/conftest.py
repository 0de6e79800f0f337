"""A test that takes `device` also runs in `make gpu REHEARSE=1`: on the CPU, with Triton's interpreter."""

from contextlib import contextmanager

import pytest
import torch

from benchmarks.timing import rehearsing


@pytest.fixture(autouse=True)
def needs_cuda(request):
    if not ("device" in request.fixturenames if rehearsing() else torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")


@pytest.fixture
def device():
    return torch.device("cpu") if rehearsing() else torch.device("cuda", 0)


@pytest.fixture
def on_waiting(device):
    """`with on_waiting("error")` raises where the host waits for the GPU. The other modes are "warn" and "default"."""

    @contextmanager
    def block(mode):
        if device.type == "cpu":
            yield
            return
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode(mode)
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    return block
