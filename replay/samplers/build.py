"""From settings to a sampler."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from replay.errors import ReplayError
from replay.samplers.base import Sampler
from replay.samplers.config import SamplerConfig

if TYPE_CHECKING:
    from torch import nn


def build_sampler(
    config: SamplerConfig, policy: nn.Module, *, stop_token_ids: Collection[int], output_dir: Path | str | None = None
) -> Sampler:
    """The sampler that `config` describes. Call it on every rank, and push weights before sampling.

    Args:
        policy: a transformers causal LM, bare or inside PEFT, DDP, FSDP2 or `torch.compile`.
        stop_token_ids: tokens that end a completion. The one that does stays in it.
        output_dir: the run's folder. Weights for a server are written under it unless `server.weights_dir` is set.
    """
    # Imported here so that reading a config, or `--help`, does not wait for torch.
    if config.kind == "embedded":
        from replay.samplers.embedded import EmbeddedSampler

        return EmbeddedSampler(config, policy, stop_token_ids)
    if output_dir is None:
        raise ReplayError(f"A {config.kind} sampler sends weights through the disk. Pass output_dir.")
    from replay.samplers.sglang import SglangSampler
    from replay.samplers.vllm import VllmSampler

    if config.kind == "vllm":
        return VllmSampler(config, policy, stop_token_ids, Path(output_dir))
    return SglangSampler(config, policy, stop_token_ids, Path(output_dir))
