"""Sources of fresh rollouts: an embedded sampler, and clients for vLLM and SGLang servers."""

from replay.samplers.base import Request, Sampler, build_sampler, derive_seed
from replay.samplers.config import SamplerConfig
from replay.samplers.run_ahead import RunAhead

__all__ = ["Request", "RunAhead", "Sampler", "SamplerConfig", "build_sampler", "derive_seed"]
