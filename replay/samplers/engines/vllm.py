"""A vLLM server."""

import hashlib
import math
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

from replay.errors import ReplayError
from replay.rollouts import Experience, Sampling
from replay.rollouts.experience import LOGPROB_SENTINEL
from replay.samplers.base import Request
from replay.samplers.engines.base import Server
from replay.values import get

# The hash of a parameter whose values a kernel has moved into a form of its own.
_EMPTY = hashlib.sha256().hexdigest()


class Vllm(Server):
    engine = "vLLM"
    default_url = "http://127.0.0.1:8000"
    generate_path = "/inference/v1/generate"
    health_path = "/health"
    label_path = "/weight_info"
    finish_field = ("choices", 0, "finish_reason")
    adapter_flags = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora and --max-lora-rank"
    adapter_paths = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"
    gates: ClassVar = {"/is_paused": "VLLM_SERVER_DEV_MODE=1", generate_path: "--enable-scale-out"}

    transfer_backend: str | None
    """That of --weight-transfer-config."""

    async def inspect(self) -> None:
        self.context_length = self.field(await self.call("/v1/models"), "data", 0, "max_model_len")
        await self._draw_a_token()

    async def take_over(self) -> None:
        if self.field(await self.call("/is_paused"), "is_paused"):
            await self.call("/resume", {})
        self.first_label, info = await self.label(), None
        with suppress(ReplayError):  # A gateway may hide it. Weights then go by disk.
            info = await self.call("/server_info?config_format=json", once=True)
        config = get(info, "vllm_config")
        adapters = get(config, "lora_config")
        loads_adapters = get(get(info, "vllm_env"), "VLLM_ALLOW_RUNTIME_LORA_UPDATING")
        self.quantisation = get(get(config, "model_config"), "quantization")
        self.adapter_rank = get(adapters, "max_lora_rank", 0) if loads_adapters else 0
        self.adapter_targets = get(adapters, "target_modules")
        self.transfer_backend = get(get(config, "weight_transfer_config"), "backend")
        self.workers = self.field(await self.call("/get_world_size"), "world_size") if self.transfer_backend else 1

    async def _draw_a_token(self) -> None:
        """With top_k = 1, it shows that the endpoint is on, and all that a sample will hold."""
        count = max(self._wanted.config.top_logprobs, 5)
        settings = {**self._sampling_fields(Sampling(top_k=1)), "max_tokens": 1, "logprobs": count}
        try:
            reply = await self.call(self.generate_path, {"token_ids": [0, 0], "sampling_params": settings})
        except ReplayError as error:
            if "logprobs" in str(error):
                raise ReplayError(f"{error} Start it with --max-logprobs {count}.") from None
            raise
        choice = self.field(reply, "choices", 0)
        if self._wanted.routes and not choice.get("routed_experts"):
            raise self.lacks_routes()
        self._returns_supports = choice.get("sampling_mask") is not None
        candidates = self.field(choice, "logprobs", "content", 0, "top_logprobs")
        self._logprobs_are_processed = self._returns_supports or self._are_processed(candidates)

    def _are_processed(self, candidates: list[dict[str, Any]]) -> bool:
        """Whether the logprobs are from after top-k: the best token and its ties then hold all the mass."""
        values = list({entry["token_id"]: entry["logprob"] for entry in candidates}.values())
        left = [value for value in values if value > LOGPROB_SENTINEL]
        truncated = len(left) < len(values)
        mass = sum(math.exp(min(value, 1.0)) for value in left)
        if mass > 1.01 or (truncated and mass < 0.99):
            raise ReplayError(f"{self.name} returns logits. Start it with --logprobs-mode processed_logprobs.")
        return truncated

    def payload(self, request: Request, adapter: str | None) -> dict[str, Any]:
        sampling, name = request.sampling, self.name
        wants_support = self._wants_support(sampling)
        if wants_support and not self._returns_supports:
            raise ReplayError(
                f"{name} returns no sampling masks. Start it with --return-sampling-mask --logprobs-mode "
                "processed_logprobs, or set sampler.support=false."
            )
        if self._returns_supports and sampling.top_k is None:  # it would answer 500 with no message
            raise ReplayError(f"{name} has --return-sampling-mask, so it needs a top_k. Set one or drop the flag.")
        if not self._logprobs_are_processed and sampling not in (Sampling(), Sampling(top_k=1)):
            raise ReplayError(
                f"{name} reports logprobs from before temperature, penalties and truncation, which are not the "
                "odds that tokens are drawn with. Start it with --logprobs-mode processed_logprobs."
            )
        if sampling.temperature < 0.01:  # vLLM would raise it to this without saying so
            raise ReplayError(f"vLLM cannot sample at temperature {sampling.temperature:g}. Use 0, or at least 0.01.")
        settings = self._sampling_fields(sampling) | {"max_tokens": request.max_new_tokens, "seed": request.seed}
        settings["stop"] = list(request.stop)
        settings["logprobs"] = self._wanted.config.top_logprobs if wants_support or not sampling.truncates else 0
        if self._wanted.routes:
            settings["routed_experts_prompt_start"] = request.routes_from
        return {"token_ids": request.prompt, "sampling_params": settings} | ({"model": adapter} if adapter else {})

    def decode(self, reply: Any, **known: Any) -> Experience:
        # The server's flags apply to every request, wanted or not.
        if not self._wanted.routes:
            reply["choices"][0].pop("routed_experts", None)
        if not self._wanted.config.support:
            reply["choices"][0].pop("sampling_mask", None)
        return super().decode(reply, **known, logprob_kind="processed" if self._logprobs_are_processed else "raw")

    async def pause(self, keeps_samples: bool) -> None:
        await self.call("/pause?mode=keep&clear_cache=false" if keeps_samples else "/pause?mode=abort", {})

    async def resume(self, keeps_samples: bool) -> None:
        if not keeps_samples:
            await self.call("/reset_prefix_cache", {})
        await self.call("/resume", {})

    async def set_label(self, label: str) -> None:
        await self.call("/update_weight_version", {"new_version": label})

    async def load_folder(self, folder: Path) -> None:
        body = {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}}
        await self.call("/collective_rpc", body, once=True)

    async def checksums(self) -> dict[str, str]:
        with suppress(ReplayError):
            found = get(await self.call("/weight_checker", {"action": "checksum"}, once=True), "checksums", {})
            return {name: value for name, value in found.items() if value != _EMPTY}
        return {}
