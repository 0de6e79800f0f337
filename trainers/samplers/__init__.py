"""Sources of fresh rollouts: an embedded sampler, and clients for vLLM and SGLang servers."""

from trainers.samplers.base import Request, Sampler, derive_seed
from trainers.samplers.config import EmbeddedConfig, SamplerConfig, ServerConfig
from trainers.samplers.run_ahead import RunAhead

__all__ = ["EmbeddedConfig", "Request", "RunAhead", "Sampler", "SamplerConfig", "ServerConfig", "derive_seed"]
