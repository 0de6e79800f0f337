"""Lets verl's real workers run on the CPU. verl loads this first, through `VERL_USE_EXTERNAL_MODULES`."""

from types import SimpleNamespace

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry

_COUNTERS = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved", "empty_cache")
_DEVICE = SimpleNamespace(
    **{name: getattr(torch.cpu, name) for name in torch.cpu.__all__},
    **dict.fromkeys(_COUNTERS, lambda *_: 0),
    mem_get_info=lambda *_: (1, 1),
    get_device_name=lambda *_: "CPU",
)


@PlatformRegistry.register(platform="cpu")
class PlatformCPU(PlatformCUDA):
    device_name = "cpu"
    vendor_name = "generic"
    device_module = _DEVICE

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"

    def empty_cache(self):
        pass

    def communication_backend_name(self):
        return "gloo"
