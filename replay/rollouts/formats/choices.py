"""Responses with `choices`: vLLM's generate, chat and completions, prime-rl's, and SGLang's OpenAI-style ones."""

from collections.abc import Mapping
from typing import Any

from replay.errors import ReplayError
from replay.rollouts.advice import how_to_get
from replay.rollouts.experience import Engine
from replay.rollouts.formats import sglang
from replay.rollouts.formats.arrays import unpack
from replay.rollouts.formats.draft import Draft
from replay.rollouts.formats.frameworks import read_compact
from replay.rollouts.formats.logprobs import (
    Candidates,
    Logprobs,
    check_support,
    read_logprobs,
    read_support,
    top_logprobs,
    with_candidate_logprobs,
)
from replay.rollouts.formats.request import RequestBody
from replay.values import as_list, as_mapping, first, get, token_ids

_SGLANG_CHOICE_KEYS = ("meta_info", "matched_stop", "response_token_ids")


def read_choice(response: Mapping, choice: Mapping, request: RequestBody) -> Draft:
    engine = _engine(response, choice)
    extension = as_mapping(response.get("sglext"), "sglext")
    prompt = first(choice.get("prompt_token_ids"), response.get("prompt_token_ids"), extension.get("input_ids"))
    ids = _completion_ids(choice, extension)
    logprobs = read_logprobs(choice.get("logprobs"), ids)
    if logprobs is not None:
        logprobs = _without_echo(logprobs, first(prompt, request.prompt()), ids, request)
    finish_reason, stop_reason = sglang.read_finish(
        choice.get("finish_reason"), first(choice.get("stop_reason"), choice.get("matched_stop"))
    )
    ids = first(ids, get(logprobs, "ids"), [] if _says_nothing(choice, finish_reason) else None)
    if ids is None:
        cure = how_to_get("token ids", engine)
        raise ReplayError(f"The response has no token ids, and text is never tokenised again. {cure}")
    endpoint = _endpoint(response, choice)
    draft = Draft(
        engine=engine,
        endpoint=f"{endpoint} stream" if response.get("streamed") and endpoint != "generate" else endpoint,
        checkpoint_defaults=endpoint == "chat" or (endpoint, engine) == ("completions", "vllm"),
        prompt=prompt,
        prompt_tokens=get(response.get("usage"), "prompt_tokens") if _counts_one_prompt(response, endpoint) else None,
        completion=token_ids(ids, "token_ids"),
        routes=choice.get("routed_experts"),
        finish_reason=finish_reason,
        stop_reason=stop_reason,
        weight_versions=choice.get("weight_versions"),
        extras={
            "placeholders": response.get("mm_placeholders"),
            "assistant_tokens_mask": first(choice.get("assistant_tokens_mask"), response.get("assistant_tokens_mask")),
        },
    )
    drops_logprobs = (engine, draft.endpoint) == ("sglang", "chat stream") and finish_reason != "nan"
    if drops_logprobs and logprobs is not None and len(logprobs.values) < len(ids):
        raise ReplayError(
            f"There are {len(logprobs.values)} logprobs for {len(ids)} completion tokens. SGLang's chat stream sends "
            "none for a token that adds no text, such as EOS. Use /generate, or sample without streaming."
        )
    _add_logprobs_and_support(draft, choice, logprobs)
    if engine == "sglang":
        _add_sglang_extensions(draft, response, choice, extension)
    return draft


def _engine(response: Mapping, choice: Mapping) -> Engine:
    from_sglang = "sglext" in response or get(response.get("metadata"), "weight_version") is not None
    return "sglang" if from_sglang or any(key in choice for key in _SGLANG_CHOICE_KEYS) else "vllm"


def _endpoint(response: Mapping, choice: Mapping) -> str:
    kind = str(response.get("object"))
    if kind.startswith("chat") or "message" in choice or "delta" in choice:
        return "chat"
    return "completions" if kind == "text_completion" else "generate"


def _counts_one_prompt(response: Mapping, endpoint: str) -> bool:
    return endpoint != "completions" or len(response["choices"]) == 1


def _says_nothing(choice: Mapping, finish_reason: Any) -> bool:
    """Whether the choice was cut off before its first token."""
    texts = (choice.get("text"), get(choice.get("message"), "content"), choice.get("logprobs"))
    return finish_reason in ("abort", "unfinished") and not any(texts)


def _completion_ids(choice: Mapping, extension: Mapping) -> Any:
    ids = first(choice.get("token_ids"), choice.get("response_token_ids"))
    per_choice = as_list(extension.get("output_ids"), "sglext.output_ids")
    if ids is None and choice["index"] < len(per_choice):
        return per_choice[choice["index"]]
    triples = get(choice.get("meta_info"), "output_token_logprobs")
    return ids if ids is not None or triples is None else [triple[1] for triple in triples]


def _without_echo(logprobs: Logprobs, prompt: Any, ids: Any, request: RequestBody) -> Logprobs:
    """Drop the prompt's entries, which `echo` puts first and which begin with a null."""
    if prompt is None or not (request.setting("echo") or logprobs.values[:1] == [None]):
        return logprobs
    if ids is None:
        echoed = (logprobs.ids or [])[: len(prompt)] == list(prompt)
    else:
        echoed = len(logprobs.values) == len(prompt) + len(ids)
    return logprobs.without_first(len(prompt)) if echoed else logprobs


def _add_logprobs_and_support(draft: Draft, choice: Mapping, logprobs: Logprobs | None) -> None:
    if choice.get("sampling_mask") is not None:
        draft.support = read_support(choice["sampling_mask"])
        # vLLM refuses to start with sampling masks in any other logprobs mode.
        draft.logprob_kind = "processed"
    draft.logprobs = unpack(choice.get("completion_logprobs"), "completion_logprobs", "float32")
    if logprobs is not None and draft.finish_reason != "nan":
        logprobs.check_belong_to(draft.completion)
        draft.logprobs = logprobs.values
    if choice.get("compact_logprobs") is not None:
        draft.logprobs, draft.support = read_compact(choice["compact_logprobs"], draft.completion, draft.support)
    elif logprobs is not None and logprobs.candidates and len(logprobs.candidates) == len(draft.completion):
        _add_candidates(draft, logprobs.candidates)


def _add_candidates(draft: Draft, candidates: Candidates) -> None:
    if draft.support is not None:
        check_support(draft.support, draft.completion)
        draft.support = with_candidate_logprobs(draft.support, candidates)
        return
    # vLLM lists the sampled token first. Rows of two lengths are k candidates and k plus an unlikely sample. Rows of
    # one length may have been cut to k, in which case only k - 1 of them are sure to be the likeliest.
    lengths = {len(row) for row in candidates if row}
    draft.support = top_logprobs(candidates, min(lengths, default=0) - (len(lengths) == 1))


def _add_sglang_extensions(draft: Draft, response: Mapping, choice: Mapping, extension: Mapping) -> None:
    if extension.get("routed_experts"):
        if len(response["choices"]) > 1:
            raise ReplayError(
                f"sglext holds the routes of one choice, but there are {len(response['choices'])}. Use /generate, or "
                'send "return_meta_info": true on chat, or n = 1.'
            )
        draft.routes = extension["routed_experts"]
    meta = as_mapping(choice.get("meta_info"), "meta_info")
    if meta.get("finish_reason") is not None and sglang.read_finish(meta["finish_reason"])[0] == "nan":
        draft.finish_reason = "nan"
    sglang.add_meta_info(draft, meta)
    if choice["index"] == 0 and not draft.weight_versions:
        sglang.add_weight_versions(draft, as_mapping(response.get("metadata"), "metadata"))
