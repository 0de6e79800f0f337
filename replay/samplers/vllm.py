"""Sampling from a vLLM server through `/inference/v1/generate`."""

import math
from pathlib import Path
from typing import Any

from replay.errors import ReplayError
from replay.rollouts import Experience, Sampling, decode
from replay.rollouts.experience import LOGPROB_SENTINEL
from replay.samplers.base import Request
from replay.samplers.connection import Refused
from replay.samplers.server import Aborted, ServerSampler

# vLLM raises a lower temperature to this without saying so.
_LOWEST_TEMPERATURE = 0.01
_PROBED_CANDIDATES = 5


class VllmSampler(ServerSampler):
    engine = "vLLM"
    default_url = "http://127.0.0.1:8000"
    generate_path = "/inference/v1/generate"
    health_path = "/health"

    def _inspect_server(self) -> None:
        self.context_length = self._field(self._server.call("/v1/models"), "data", 0, "max_model_len")
        if self._field(self._call_gated("/is_paused", None, "VLLM_SERVER_DEV_MODE=1"), "is_paused"):
            self._server.call("/resume", {})  # left so by a run that died during a push
        choice = self._probe()
        if self._wants_routes and not choice.get("routed_experts"):
            raise self._lacks_routes()
        self._returns_supports = choice.get("sampling_mask") is not None
        candidates = self._field(choice, "logprobs", "content", 0, "top_logprobs")
        self._logprobs_are_processed = self._returns_supports or self._are_processed(candidates)

    def _probe(self) -> Any:
        """Draw one token with top_k = 1. No endpoint reports the server's flags, but this shows all that matter."""
        candidates = max(self._config.top_logprobs, _PROBED_CANDIDATES)
        settings = {**self._sampling_fields(Sampling(top_k=1)), "max_tokens": 1, "logprobs": candidates}
        probe = {"token_ids": [0, 0], "sampling_params": settings}
        try:
            return self._field(self._call_gated(self.generate_path, probe, "--enable-scale-out"), "choices", 0)
        except Refused as error:
            if error.status == 400 and "logprobs" in str(error):
                raise ReplayError(f"{error} Start it with --max-logprobs {candidates}.") from None
            raise

    def _call_gated(self, path: str, body: dict[str, Any] | None, setting: str) -> Any:
        try:
            return self._server.call(path, body)
        except Refused as error:
            if error.status not in (403, 404):
                raise
            raise ReplayError(f"{self._server.name} does not serve {path}. Start it with {setting}.") from None

    def _are_processed(self, candidates: list[dict[str, Any]]) -> bool:
        """Whether the logprobs are from after top-k: the best token and its ties then hold all the mass."""
        values = list({entry["token_id"]: entry["logprob"] for entry in candidates}.values())
        left = [value for value in values if value > LOGPROB_SENTINEL]
        truncated = len(left) < len(values)
        mass = sum(math.exp(min(value, 1.0)) for value in left)
        if mass > 1.01 or (truncated and mass < 0.99):
            raise ReplayError(f"{self._server.name} returns logits. Start it with --logprobs-mode processed_logprobs.")
        return truncated

    def _payload(self, request: Request) -> dict[str, Any]:
        self._check_settings(request.sampling)
        has_members = self._wants_support(request.sampling) or not request.sampling.truncates
        settings = {
            **self._sampling_fields(request.sampling),
            "max_tokens": request.max_new_tokens,
            "seed": request.seed,
            "logprobs": self._config.top_logprobs if has_members else 0,
        }
        if self._wants_routes:
            settings["routed_experts_prompt_start"] = request.routes_from
        return {"token_ids": request.prompt, "sampling_params": settings}

    def _check_settings(self, sampling: Sampling) -> None:
        name = self._server.name
        if self._wants_support(sampling) and not self._returns_supports:
            raise ReplayError(
                f"{name} returns no sampling masks. Start it with --return-sampling-mask --logprobs-mode "
                "processed_logprobs, or set sampler.support=false."
            )
        if self._returns_supports and sampling.top_k is None:  # it would answer 500 with no message
            raise ReplayError(
                f"{name} runs with --return-sampling-mask, so it needs a top_k. Set one or drop the flag."
            )
        if not self._logprobs_are_processed and sampling not in (Sampling(), Sampling(top_k=1)):
            raise ReplayError(
                f"{name} reports logprobs from before temperature, penalties and truncation, which are not the "
                "odds that tokens are drawn with. Start it with --logprobs-mode processed_logprobs."
            )
        if sampling.temperature < _LOWEST_TEMPERATURE:
            raise ReplayError(f"vLLM cannot sample at temperature {sampling.temperature:g}. Use 0, or at least 0.01.")

    def _decode(self, request: Request, payload: dict[str, Any], reply: Any) -> Experience:
        choice = self._field(reply, "choices", 0)
        if self._field(choice, "finish_reason") == "abort":
            raise Aborted("the engine aborted the sample")
        # The server's flags apply to every request, wanted or not.
        if not self._wants_routes:
            choice.pop("routed_experts", None)
        if not self._config.support:
            choice.pop("sampling_mask", None)
        (experience,) = decode(
            reply,
            request=payload,
            config=self._model_config,
            sampling=request.sampling,
            logprob_kind="processed" if self._logprobs_are_processed else "raw",
        )
        return experience

    def _load(self, folder: Path, label: str) -> None:
        call = self._server.call
        call("/pause?mode=abort", {})
        self._reload(folder, "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        call("/update_weight_version", {"new_version": label})
        self._check_label(self._field(call("/weight_info"), "weight_version"), expected=label)
        call("/reset_prefix_cache", {})
        call("/resume", {})
