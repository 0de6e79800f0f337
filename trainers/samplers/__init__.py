"""Sources of fresh rollouts: an embedded sampler, and clients for vLLM and SGLang servers."""

from trainers.samplers.base import Request, Sampler, derive_seed
from trainers.samplers.build import build_sampler
from trainers.samplers.config import SamplerConfig
from trainers.samplers.run_ahead import RunAhead

__all__ = ["Request", "RunAhead", "Sampler", "SamplerConfig", "build_sampler", "derive_seed"]
