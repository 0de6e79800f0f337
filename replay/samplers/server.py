"""Sampling from a vLLM or an SGLang server."""

import hashlib
import math
import shutil
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from replay.distributed import on_main_rank, rank
from replay.errors import ReplayError
from replay.rollouts import Experience, Sampling, WeightSpan, decode
from replay.rollouts.experience import LOGPROB_SENTINEL
from replay.routing import find_routers
from replay.samplers.base import EngineSampler, Lost, Request
from replay.samplers.config import SamplerConfig
from replay.samplers.connection import Connection, Transient
from replay.samplers.weights import save_checkpoint, stock_model


class ServerSampler(EngineSampler):
    """Sends one request of token ids per sample. Every rank samples; rank 0 alone controls the server."""

    engine: ClassVar[str]
    default_url: ClassVar[str]
    generate_path: ClassVar[str]
    health_path: ClassVar[str]
    finish_field: ClassVar[tuple[str | int, ...]]
    gates: ClassVar[Mapping[str, str]] = {}
    stops_on_strings = True

    def __init__(
        self, config: SamplerConfig, policy: nn.Module, stop_token_ids: Collection[int], output_dir: Path | None
    ) -> None:
        """Without `output_dir`, it samples from the weights that the server has, and changes nothing there."""
        super().__init__(config, stock_model(policy).config, stop_token_ids)
        self._wants_routes = config.routes and bool(find_routers(policy))
        self._pushes = output_dir is not None
        self.version = None if self._pushes else 0
        self._leads, run = self._pushes and rank() == 0, (output_dir or Path()).resolve()
        self._weights_dir = run / "sampler_weights"
        if (shared := config.server.weights_dir) is not None:
            # Runs may share weights_dir. A resumed run finds its folder again and clears what a crash left there.
            digest = hashlib.sha256(bytes(run)).hexdigest()[:12]
            self._weights_dir = shared.expanduser().resolve() / f"{run.name}-{digest}"
        self._server = Connection(config.server, self.engine, self.default_url, self.gates, self._count)
        try:
            self._inspect_server()
        except BaseException:
            self._server.close()
            raise

    @abstractmethod
    def _inspect_server(self) -> None:
        """Read the server's context length, and name any flag that it lacks, before weights are written."""

    @abstractmethod
    def _payload(self, request: Request) -> dict[str, Any]:
        """Build the body to send. Raises if this server cannot sample and record as asked."""

    @abstractmethod
    def _load(self, folder: Path, label: str) -> None:
        """Pause, load, label, clear the prefix cache, resume.

        A failure or an interrupt leaves the server paused, as its weights may be half loaded. The next run resumes it.
        """

    def push(self, policy: nn.Module, version: int) -> None:
        self.version = None
        folder = self._weights_dir / f"version-{version}"
        # This also waits for every rank: pausing would abort the samples of one that is still drawing.
        save_checkpoint(policy, folder, getattr(torch, self._config.server.weights_dtype))
        on_main_rank(lambda: self._load(folder, str(version)))
        self._delete_weights(keep=folder)
        self.version = version

    async def sample(self, request: Request) -> Experience | None:
        admitted = self._admit(request)
        if isinstance(admitted, Lost):
            return self._account(admitted)
        return self._account(await self._server.run_async(self._draw_one, admitted, self._payload(admitted)))

    def close(self) -> None:
        self._server.close()
        self._delete_weights()

    def _delete_weights(self, keep: Path | None = None) -> None:
        if self._leads:
            for old in set(self._weights_dir.glob("version-*")) - {keep}:
                shutil.rmtree(old, ignore_errors=True)
            with suppress(OSError):  # it is not empty, or not there
                self._weights_dir.rmdir()

    def _draw(self, requests: Sequence[Request]) -> list[Experience | Lost]:
        return self._server.run(self._draw_one, [(request, self._payload(request)) for request in requests])

    async def _draw_one(self, request: Request, payload: dict[str, Any]) -> Experience | Lost:
        try:
            return await self._server.with_retries(self._attempt, request, payload)
        except Transient as error:
            try:
                await self._server.send(self.health_path, expect_json=False)
            except Transient:
                raise self._server.gave_up(error) from None
            return Lost(f"{self._server.name} failed every attempt: {error}")

    async def _attempt(self, request: Request, payload: dict[str, Any]) -> Experience:
        reply = await self._server.send(self.generate_path, payload)
        if not isinstance(reply, dict) or reply.get("error"):
            raise Transient(f"{self.generate_path} answered {self._server.quote(str(reply))}")
        if self._field(reply, *self.finish_field) == "abort":
            self._count("aborted_samples")
            raise Transient("the engine aborted the sample")
        experience = self._decode(reply, request=payload, sampling=request.sampling)
        if experience.finish_reason not in ("stop", "length"):
            raise Transient(f"the sample ended with {self._server.quote(str(experience.finish_reason))}")
        if self._wants_routes and experience.routed_experts is None:
            raise self._lacks_routes()
        if not self._pushes:
            return experience
        label = str(self.version)
        for span in experience.weight_versions:
            self._check_label(span.version, label)
        return replace(experience, weight_versions=(WeightSpan(label, 0, experience.completion_length),))

    def _decode(self, reply: Any, **known: Any) -> Experience:
        (experience,) = decode(reply, config=self._model_config, **known)
        return experience

    def _check_label(self, found: Any, pushed: str) -> None:
        if found != pushed:
            raise ReplayError(
                f"{self._server.name} is on weights {self._server.quote(str(found))}, but version {pushed} "
                "was pushed. It has restarted, another run is using it, or the URL leads to several servers."
            )

    def _wants_support(self, sampling: Sampling) -> bool:
        wanted = self._config.support and sampling.truncates
        if wanted and sampling.top_k is None:
            raise ReplayError(
                f"{self.engine} records the support only when top_k is set. Add a top_k that top_p and min_p rarely "
                "reach, such as 512, or set sampler.support=false."
            )
        return wanted

    def _sampling_fields(self, sampling: Sampling) -> dict[str, Any]:
        """Spell out every setting: an engine may fill an omitted one from the checkpoint's generation config."""
        return asdict(sampling) | {
            "top_k": sampling.top_k or -1,
            "logit_bias": {str(token): bias for token, bias in dict(sampling.logit_bias).items()} or None,
            "stop_token_ids": self._stop_token_ids,
            "n": 1,
        }

    def _lacks_routes(self) -> ReplayError:
        return ReplayError(
            f"{self._server.name} returns no routed experts. Start it with --enable-return-routed-experts, "
            "or set sampler.routes=false."
        )

    def _reload(self, folder: Path, path: str, body: dict[str, Any]) -> None:
        try:
            self._server.call(path, body)
        except ReplayError as error:
            raise ReplayError(
                "The weights did not load. The server must serve the policy's architecture and be able to read "
                f"{folder} (sampler.server.weights_dir). {error}"
            ) from None

    def _field(self, reply: Any, *path: str | int) -> Any:
        """Read a part of a reply that this engine always sends."""
        try:
            for step in path:
                reply = reply[step]
        except (LookupError, TypeError):
            raise ReplayError(
                f"A reply from {self._server.name} lacks {'.'.join(map(str, path))}. "
                f"Check that sampler.server.url leads to a recent {self.engine} server."
            ) from None
        return reply


class VllmSampler(ServerSampler):
    engine = "vLLM"
    default_url = "http://127.0.0.1:8000"
    generate_path = "/inference/v1/generate"
    health_path = "/health"
    finish_field = ("choices", 0, "finish_reason")
    gates: ClassVar = {"/is_paused": "VLLM_SERVER_DEV_MODE=1", generate_path: "--enable-scale-out"}

    def _inspect_server(self) -> None:
        self.context_length = self._field(self._server.call("/v1/models"), "data", 0, "max_model_len")
        if self._pushes and self._field(self._server.call("/is_paused"), "is_paused"):
            self._server.call("/resume", {})  # left so by a run that died during a push
        # No endpoint reports the server's flags, but one token drawn with top_k = 1 shows all that matter.
        count = max(self._config.top_logprobs, 5)
        settings = {**self._sampling_fields(Sampling(top_k=1)), "max_tokens": 1, "logprobs": count}
        try:
            reply = self._server.call(self.generate_path, {"token_ids": [0, 0], "sampling_params": settings})
        except ReplayError as error:
            if "logprobs" in str(error):
                raise ReplayError(f"{error} Start it with --max-logprobs {count}.") from None
            raise
        choice = self._field(reply, "choices", 0)
        if self._wants_routes and not choice.get("routed_experts"):
            raise self._lacks_routes()
        self._returns_supports = choice.get("sampling_mask") is not None
        candidates = self._field(choice, "logprobs", "content", 0, "top_logprobs")
        self._logprobs_are_processed = self._returns_supports or self._are_processed(candidates)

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
        sampling, name = request.sampling, self._server.name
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
        settings["logprobs"] = self._config.top_logprobs if wants_support or not sampling.truncates else 0
        if self._wants_routes:
            settings["routed_experts_prompt_start"] = request.routes_from
        return {"token_ids": request.prompt, "sampling_params": settings}

    def _decode(self, reply: Any, **known: Any) -> Experience:
        # The server's flags apply to every request, wanted or not.
        if not self._wants_routes:
            reply["choices"][0].pop("routed_experts", None)
        if not self._config.support:
            reply["choices"][0].pop("sampling_mask", None)
        return super()._decode(reply, **known, logprob_kind="processed" if self._logprobs_are_processed else "raw")

    def _load(self, folder: Path, label: str) -> None:
        call = self._server.call
        call("/pause?mode=abort", {})
        self._reload(folder, "/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        call("/update_weight_version", {"new_version": label})
        self._check_label(self._field(call("/weight_info"), "weight_version"), label)
        call("/reset_prefix_cache", {})
        call("/resume", {})


class SglangSampler(ServerSampler):
    engine = "SGLang"
    default_url = "http://127.0.0.1:30000"
    generate_path = "/generate"
    health_path = "/model_info"  # /health generates a token, and so waits while the server is paused
    finish_field = ("meta_info", "finish_reason", "type")

    def _inspect_server(self) -> None:
        info = self._server.call("/server_info")
        self.context_length = self._field(info, "max_req_input_len")
        self._largest_support: int | None = info.get("sampling_mask_max_tokens")
        if self._wants_routes and not info.get("enable_return_routed_experts"):
            raise self._lacks_routes()

    def _payload(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        settings: dict[str, Any] = {"max_new_tokens": request.max_new_tokens, "min_new_tokens": 0}
        settings |= {"sampling_seed": request.seed, "stop": list(request.stop)}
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

    def _load(self, folder: Path, label: str) -> None:
        call = self._server.call
        call("/pause_generation", {"mode": "abort"})
        # Its own flush, if refused, would report a failure although the weights have changed.
        self._reload(folder, "/update_weights_from_disk", {"model_path": str(folder), "flush_cache": False})
        call("/update_weight_version", {"new_version": label, "abort_all_requests": False})
        self._check_label(self._field(call("/model_info"), "weight_version"), label)
        call("/flush_cache?timeout=30", {}, expect_json=False)
        call("/continue_generation", {})


def attach(config: SamplerConfig, model: nn.Module, stop_token_ids: Collection[int]) -> ServerSampler:
    """A sampler of the weights that `server.url` serves, whichever engine that is. `model` needs no weights."""
    server = Connection(config.server.model_copy(update={"retries": 0}), "The server", "", {}, lambda _: None)
    kind: type[ServerSampler] = SglangSampler
    try:
        server.call(SglangSampler.health_path)
    except ReplayError:  # vLLM has no such path. If the server is down, the next call says so.
        kind = VllmSampler
    finally:
        server.close()
    return kind(config, model, stop_token_ids, None)
