"""An SGLang server."""

from contextlib import suppress
from pathlib import Path
from typing import Any

from replay.errors import ReplayError
from replay.samplers.base import Request
from replay.samplers.engines.base import Server
from replay.values import get


class Sglang(Server):
    engine = "SGLang"
    default_url = "http://127.0.0.1:30000"
    generate_path = "/generate"
    health_path = "/model_info"  # /health generates a token, and so waits while the server is paused
    label_path = "/model_info"
    finish_field = ("meta_info", "finish_reason", "type")
    adapter_flags = "--enable-lora, --max-lora-rank and --lora-target-modules"
    adapter_paths = "/load_lora_adapter", "/unload_lora_adapter"

    device: str | None
    is_one_replica: bool
    """Whether tensor parallelism alone spreads it, so that each worker has a rank of its own in a broadcast."""

    def needs_admin_key(self, path: str) -> bool:
        return path not in (self.generate_path, "/model_info", "/server_info")

    async def inspect(self) -> None:
        info = await self.call("/server_info")
        self.context_length = self.field(info, "max_req_input_len")
        if self._wanted.routes and not info.get("enable_return_routed_experts"):
            raise self.lacks_routes()
        self._largest_support: int | None = info.get("sampling_mask_max_tokens")
        # One seeded request moves its whole batch from FlashInfer's sampler to a sort of the vocabulary.
        self._takes_seeds = info.get("enable_deterministic_inference") or info.get("sampling_backend") == "pytorch"

    async def take_over(self) -> None:
        info = await self.call("/server_info")
        self.device, self.workers = info.get("device"), get(info, "tp_size", 1)
        self.is_one_replica = get(info, "dp_size", 1) == get(info, "pp_size", 1) == 1
        self.quantisation = info.get("quantization")
        takes_adapters = info.get("enable_lora") and get(info, "dp_size", 1) == 1
        self.adapter_rank = get(info, "max_lora_rank", 0) if takes_adapters else 0
        self.first_label = await self.label()
        await self.call("/continue_generation", {})

    def payload(self, request: Request, adapter: str | None) -> dict[str, Any]:
        sampling = request.sampling
        settings = {"max_new_tokens": request.max_new_tokens, "min_new_tokens": 0, "stop": list(request.stop)}
        if self._takes_seeds:
            settings["sampling_seed"] = request.seed
        payload = {
            "input_ids": request.prompt,
            "sampling_params": self._sampling_fields(sampling) | settings,
            "return_logprob": True,
        }
        if self._wanted.routes:
            payload |= {"return_routed_experts": True, "routed_experts_start_len": request.routes_from}
        if self._wants_support(sampling):
            if sampling.top_k and self._largest_support and sampling.top_k > self._largest_support:
                raise ReplayError(
                    f"top_k is {sampling.top_k}, but {self.name} records at most {self._largest_support} "
                    "tokens of a support. Lower top_k, or raise the server's --sampling-mask-max-tokens."
                )
            payload |= {"return_sampling_mask": True, "sampling_logprobs_mode": "support"}
        if not sampling.truncates:
            payload["top_logprobs_num"] = self._wanted.config.top_logprobs
        return payload | ({"lora_path": adapter} if adapter else {})

    async def pause(self, keeps_samples: bool) -> None:
        # Its third mode, retract, would compute the samples' routes again under the new weights.
        await self.call("/pause_generation", {"mode": "in_place" if keeps_samples else "abort"})

    async def resume(self, keeps_samples: bool) -> None:
        if not keeps_samples:
            await self.call("/flush_cache?timeout=30", {}, expect_json=False)
        await self.call("/continue_generation", {})

    async def set_label(self, label: str) -> None:
        await self.call("/update_weight_version", {"new_version": label, "abort_all_requests": False})

    async def load_folder(self, folder: Path) -> None:
        # Its own flush, if refused, would report a failure although the weights have changed.
        await self.call("/update_weights_from_disk", {"model_path": str(folder), "flush_cache": False}, once=True)

    async def checksums(self) -> dict[str, str]:
        for action in ("raw_checksum", "checksum"):  # The older one hides the scales of FP8 weights.
            with suppress(ReplayError):
                workers = get(await self.call("/weights_checker", {"action": action}, once=True), "ranks", [])
                return {
                    f"{number}:{name}": value
                    for number, worker in enumerate(workers)
                    for name, value in get(worker, "checksums", {}).items()
                }
        return {}
