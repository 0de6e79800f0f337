"""Sampling from an SGLang server through `/generate`."""

from pathlib import Path
from typing import Any

from replay.errors import ReplayError
from replay.rollouts import Experience, decode
from replay.samplers.base import Request
from replay.samplers.server import Aborted, ServerSampler


class SglangSampler(ServerSampler):
    engine = "SGLang"
    default_url = "http://127.0.0.1:30000"
    generate_path = "/generate"
    health_path = "/model_info"  # /health generates a token, and so waits while the server is paused

    def _inspect_server(self) -> None:
        info = self._server.call("/server_info")
        self.context_length = self._field(info, "max_req_input_len")
        self._largest_support: int | None = info.get("sampling_mask_max_tokens")
        if self._wants_routes and not info.get("enable_return_routed_experts"):
            raise self._lacks_routes()

    def _payload(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        settings = {"max_new_tokens": request.max_new_tokens, "min_new_tokens": 0, "sampling_seed": request.seed}
        payload = {
            "input_ids": request.prompt,
            "sampling_params": self._sampling_fields(sampling) | settings,
            "return_logprob": True,
        }
        if self._wants_routes:
            payload |= {"return_routed_experts": True, "routed_experts_start_len": request.routes_from}
        if self._wants_support(sampling):
            if sampling.top_k and self._largest_support and sampling.top_k > self._largest_support:
                raise ReplayError(
                    f"top_k is {sampling.top_k}, but {self._server.name} records at most {self._largest_support} "
                    "tokens of a support. Lower top_k, or raise the server's --sampling-mask-max-tokens."
                )
            payload |= {"return_sampling_mask": True, "sampling_logprobs_mode": "support"}
        if not sampling.truncates:
            payload["top_logprobs_num"] = self._config.top_logprobs
        return payload

    def _decode(self, request: Request, payload: dict[str, Any], reply: Any) -> Experience:
        if self._field(reply, "meta_info", "finish_reason", "type") == "abort":
            raise Aborted("the engine aborted the sample")
        (experience,) = decode(reply, request=payload, config=self._model_config, sampling=request.sampling)
        return experience

    def _load(self, folder: Path, label: str) -> None:
        call = self._server.call
        call("/pause_generation", {"mode": "abort"})
        # Its own flush, if refused, would report a failure although the weights have changed.
        self._reload(folder, "/update_weights_from_disk", {"model_path": str(folder), "flush_cache": False})
        call("/update_weight_version", {"new_version": label, "abort_all_requests": False})
        self._check_label(self._field(call("/model_info"), "weight_version"), expected=label)
        call("/flush_cache?timeout=30", {}, expect_json=False)
        call("/continue_generation", {})
