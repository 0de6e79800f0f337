"""What to change on the server or in the request when a rollout lacks something."""

_CURES = {
    "token ids": {
        "vllm": 'send "return_token_ids": true',
        "sglang": 'send "return_token_ids": true (on /generate, "return_logprob": true; in a chat stream, '
        '"return_output_ids_in_sglext": true)',
    },
    "prompt ids": {
        "vllm": 'pass the request, or send "return_token_ids": true',
        "sglang": 'pass the request, or send "return_prompt_token_ids": true '
        '(in a chat stream, "return_input_ids_in_sglext": true)',
    },
    "logprobs": {
        "vllm": 'send "logprobs": 0 (on chat, "logprobs": true)',
        "sglang": 'send "return_logprob": true (on chat, "logprobs": true)',
    },
    "routes": {
        "vllm": "start the server with --enable-return-routed-experts and check that no gateway drops "
        '"routed_experts" (chat and completions streams never carry it)',
        "sglang": 'start the server with --enable-return-routed-experts and send "return_routed_experts": true '
        "at the top level of the request",
    },
    "support": {
        "vllm": "start the server with --return-sampling-mask --logprobs-mode processed_logprobs and use "
        "/inference/v1/generate with top_k > 0",
        "sglang": 'send "return_sampling_mask": true at the top level of the request, with top_k > 0 '
        '(on chat, also "return_meta_info": true and no streaming)',
    },
    "weight versions": {
        "vllm": 'use /inference/v1/generate, or send "return_weight_versions": true',
        "sglang": 'use /generate, or send "return_meta_info": true',
    },
}
_ENGINE_NAMES = {"vllm": "vLLM", "sglang": "SGLang"}


def how_to_get(missing: str, engine: str | None = None) -> str:
    """One sentence for `engine`, or one for each engine when it is unknown."""
    cures = _CURES[missing]
    return " ".join(f"On {_ENGINE_NAMES[name]}, {cure}." for name, cure in cures.items() if engine in (name, None))
