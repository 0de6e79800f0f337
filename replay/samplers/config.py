"""Settings of the samplers: the `sampler` section of a training config."""

from pathlib import Path
from typing import Literal

from pydantic import Field

from replay.settings import Section

Precision = Literal["fp32", "bf16", "int8", "int4"]


class EmbeddedConfig(Section):
    """The sampler that runs inside each training process."""

    precision: Precision = "bf16"
    """Of the sampler's copy of the policy. int8 and int4 round the weights and compute in bf16."""
    batch_size: int = Field(default=256, ge=1)
    """Most sequences that one rank decodes at once."""
    cuda_graphs: bool = True
    """Launch each decoding step as one CUDA graph where possible. Turn it off if other threads use the GPU."""


class ServerConfig(Section):
    """How to reach a vLLM or SGLang server."""

    url: str | None = Field(default=None, pattern=r"^https?://[^/@\s]+(/\S*)?$")
    """As http://HOST:PORT, without /v1 or credentials. Unset: the engine's default port on 127.0.0.1."""
    api_key_env: str = Field(default="SAMPLER_API_KEY", pattern=r"^[A-Za-z_]\w*$")
    """Name of the environment variable that holds the API key, if the server wants one."""
    weights_dir: Path | None = None
    """Where pushed weights are written; the server must see it under the same path. Unset: in the run's folder."""
    weights_dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    """Of pushed weights. Match the server's --dtype."""
    concurrency: int = Field(default=256, ge=1)
    """Most requests that one rank has in flight."""
    timeout: float = Field(default=600.0, gt=0)
    """Seconds to wait for one reply, be it a sample or a weight load."""
    retries: int = Field(default=5, ge=0)
    """Further attempts after a time-out, a dropped connection, a 5xx reply or an aborted sample."""


class SamplerConfig(Section):
    """What generates rollouts, and what it records for replay."""

    kind: Literal["embedded", "vllm", "sglang"] = "embedded"
    """The engine that samples."""
    max_staleness: int = Field(default=0, ge=0)
    """Most steps by which a rollout may lag the policy. Above 0, sampling overlaps with training."""
    routes: bool = True
    """Record the experts that each token used. Ignored for a dense model."""
    support: bool = True
    """Record the tokens that survived top-k, top-p and min-p. Ignored when none of them is on."""
    top_logprobs: int = Field(default=0, ge=0)
    """Likeliest tokens to record with their logprobs: if nothing truncates, or of the support on vLLM."""
    embedded: EmbeddedConfig = Field(default_factory=EmbeddedConfig)
    server: ServerConfig = Field(default_factory=ServerConfig)
