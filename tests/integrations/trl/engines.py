"""Stand-ins for TRL's vLLM. They route by token id, which no router would, so only replay matches them."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from unittest.mock import patch

import torch
from packaging.version import Version
from trl.generation import vllm_client, vllm_generation
from trl.trainer import grpo_trainer

import replay
from replay.routing import find_routers
from tests.samplers.servers import FakeVllm, _members


@contextmanager
def routed_by_token(model):
    routers, forward = find_routers(model), model.forward

    def routed(input_ids, **inputs):
        offsets = torch.arange(routers.num_layers)[:, None] + 3 * torch.arange(routers.top_k)
        with replay.force_routes(model, (input_ids[..., None, None] + offsets) % routers.num_experts):
            return forward(input_ids, **inputs)

    with patch.object(model, "forward", routed):
        yield


class Server(FakeVllm):
    """Adds what TRL's client asks for: `n` samples a prompt, the completions endpoint and the server's settings."""

    def __init__(self, model, **options):
        super().__init__(model, context_length=512, **options)
        self.times_asked = Counter()

    def sample(self, prompt, settings, max_tokens, seed):
        """Requests arrive in any order, so the seed follows the prompt."""
        self.times_asked[key := tuple(prompt)] += 1
        with routed_by_token(self.model):
            return super().sample(prompt, settings, max_tokens, hash((key, self.times_asked[key])) % 2**31)

    def control(self, path, body):
        if path == "/server_info":
            settings = {"logprobs_mode": self.logprobs_mode, "return_sampling_mask": self.masks}
            return 200, {"vllm_config": {"model_config": settings}}
        if path != "/v1/completions":
            return super().control(path, body)
        choices = []
        for prompt in body["prompt"]:
            for choice in self.generate({"token_ids": prompt, "sampling_params": body}, False)[1]["choices"]:
                entries = choice["logprobs"]["content"]
                names, values = [f"token_id:{each['token_id']}" for each in entries], [e["logprob"] for e in entries]
                top = [{name: value} for name, value in zip(names, values, strict=True)]
                logprobs = {"tokens": names, "token_logprobs": values, "top_logprobs": top}
                kept = {key: choice[key] for key in ("token_ids", "finish_reason", "routed_experts")}
                choices.append(kept | {"index": len(choices), "logprobs": logprobs, "prompt_token_ids": prompt})
        return 200, {"id": "cmpl-1", "object": "text_completion", "choices": choices}

    def generate(self, body, aborted):
        replies = [FakeVllm.generate(self, body, aborted) for _ in range(body["sampling_params"]["n"])]
        choices = [reply["choices"][0] | {"index": index} for index, (_, reply) in enumerate(replies)]
        return 200, {"request_id": "generate-tokens-1", "choices": choices}


def colocated(server):
    """vLLM's `LLM`, which returns routes and masks only if it was started for them."""

    def start(enable_return_routed_experts=False, return_sampling_mask=False, **_):
        def output(number, prompt, settings):
            drawn, routes, stopped = server.sample(prompt, vars(settings), settings.max_tokens, None)
            masks = SimpleNamespace(token_ids=[_members(token).tolist() for token in drawn])
            completion = SimpleNamespace(
                index=0,
                token_ids=[token.id for token in drawn],
                logprobs=[{t.id: SimpleNamespace(logprob=float(t.processed[t.id]), rank=1)} for t in drawn],
                finish_reason="stop" if stopped else "length",
                routed_experts=routes if enable_return_routed_experts else None,
                sampling_mask=masks if return_sampling_mask else None,
            )
            return SimpleNamespace(request_id=str(number), prompt_token_ids=prompt, outputs=[completion], finished=True)

        def generate(prompts, sampling_params, use_tqdm):
            return [output(number, each["prompt_token_ids"], sampling_params) for number, each in enumerate(prompts)]

        engine = SimpleNamespace(model_config=SimpleNamespace(max_model_len=server.context_length))
        return SimpleNamespace(generate=generate, llm_engine=engine)

    return start


def has_vllm(min_version="0"):
    return Version(min_version) <= Version("0.32.0")


@contextmanager
def vllm(model, mode, **options):
    """Yields the `GRPOConfig`'s settings. TRL's client and generation are real; its weight sync needs NCCL."""
    with Server(model, **options) as server, ExitStack() as stack:
        model.name_or_path = stack.enter_context(TemporaryDirectory())  # TRL reads a colocated engine's config there
        model.config.save_pretrained(model.name_or_path)

        def sync_weights(generation):
            server.model.load_state_dict(generation.model.state_dict())

        for owner, name, value in [
            *[(module, "is_vllm_available", has_vllm) for module in (vllm_client, vllm_generation, grpo_trainer)],
            (vllm_client, "_HAS_GENERATE_LOGPROBS", True),
            (vllm_client.VLLMClient, "init_communicator", lambda *_, **__: None),
            (vllm_generation.VLLMGeneration, "sync_weights", sync_weights),
            (vllm_generation, "ensure_master_addr_port", lambda: None),
            (vllm_generation, "LLM", colocated(server)),
            (vllm_generation, "SamplingParams", SimpleNamespace),
        ]:
            stack.enter_context(patch.object(owner, name, value, create=True))
        stack.enter_context(patch.dict("os.environ"))  # TRL sets RANK and the like for a colocated engine
        yield {"use_vllm": True, "vllm_mode": mode, "vllm_server_base_url": server.url}
