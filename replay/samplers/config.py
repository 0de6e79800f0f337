"""Settings of the samplers: the `sampler` section of a training config."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from replay.settings import Section

Precision = Literal["fp32", "bf16", "int8", "int4"]
_URL = r"https?://[^/@\s,]+(/[^\s,]*)?"
_Variable = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]


class EmbeddedConfig(Section):
    """The sampler that runs inside each training process."""

    precision: Precision = "bf16"
    """Of the sampler's copy of the policy. int8 and int4 round the weights and compute in bf16."""
    offset: float = Field(default=0.0, ge=0, allow_inf_nan=False)
    """A mismatch to experiment with. Each served weight is off by this x its initial value x a fixed normal draw."""
    batch_size: int = Field(default=256, ge=1)
    """Most sequences that one rank decodes at once."""
    cuda_graphs: bool = True
    """Launch each decoding step as one CUDA graph where possible. Turn it off if other threads use the GPU."""


class ServerConfig(Section):
    """How to reach vLLM or SGLang servers, and how weights reach them."""

    url: str | None = Field(default=None, pattern=rf"^{_URL}(, *{_URL})*$")
    """As http://HOST:PORT, without /v1 or credentials; commas between several. Unset: the engine's local default."""
    api_key_env: _Variable = "SAMPLER_API_KEY"
    """Name of the environment variable that holds the API key, if the server wants one."""
    admin_key_env: _Variable = "SAMPLER_ADMIN_KEY"
    """Name of the one that holds SGLang's --admin-api-key. If it is empty, the API key is sent in its place."""
    transport: Literal["auto", "adapter", "sparse", "broadcast", "disk"] = "auto"
    """How weights reach the servers. auto takes the first of the others that all servers allow."""
    trainer_host: str | None = None
    """The address at which servers reach rank 0 for a broadcast. Unset: the one from which it reaches the first."""
    bucket_megabytes: float = Field(default=512.0, gt=0)
    """Weights sent in one broadcast. Rank 0 holds two such buckets, and each of the engine's workers needs room too."""
    verify: bool = True
    """Prove by the engine's checksums that a push reaches every tensor. The first push is then made twice."""
    weights_dir: Path | None = None
    """Where disk and adapter write; servers must see it under the same path. Unset: in the run's folder."""
    weights_dtype: Literal["bfloat16", "float16", "float32"] = "bfloat16"
    """Of pushed weights. Match the server's --dtype."""
    concurrency: int = Field(default=256, ge=1)
    """Most requests that one rank has in flight."""
    timeout: float = Field(default=600.0, gt=0)
    """Seconds to wait for one reply, be it a sample or a weight load."""
    retries: int = Field(default=5, ge=0)
    """Further attempts after a time-out, a dropped connection, a 5xx reply or an aborted sample."""

    @field_validator("url", mode="before")
    @classmethod
    def _joined(cls, url: Any) -> Any:
        return ",".join(map(str, url)) if isinstance(url, list | tuple) else url

    @property
    def urls(self) -> list[str]:
        return [url.strip().rstrip("/").removesuffix("/v1") for url in self.url.split(",")] if self.url else []

    @model_validator(mode="after")
    def _each_server_once(self) -> Self:
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("sampler.server.url names a server twice")
        return self


class SamplerConfig(Section):
    """What generates rollouts, and what it records for replay."""

    kind: Literal["embedded", "vllm", "sglang"] = "embedded"
    """The engine that samples."""
    schedule: Literal["batches", "continuous"] = "batches"
    """batches samples a step's groups together, between pushes. continuous samples each alone, through pushes."""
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

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.kind == "embedded" and (self.schedule == "continuous" or self.server.transport != "auto"):
            raise ValueError("sampler.schedule=continuous and sampler.server.transport need a server. Set sampler.kind")
        if self.schedule == "continuous" and not self.max_staleness:
            raise ValueError("sampler.schedule=continuous needs a sampler.max_staleness above 0, such as 4")
        return self
