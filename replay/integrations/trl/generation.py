"""Record experiences from TRL's own generation, which keeps no routes, without changing what it samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import accumulate, pairwise
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from trl.generation import vllm_generation

from replay.distributed import exchange, gather_json, on_every_rank, world_size
from replay.errors import ReplayError, warn_once
from replay.generation import generate
from replay.models.wrappers import language_model
from replay.rollouts import Experience, Placeholder, Sampling, Support, WeightSpan, decode, join

Calls = list[tuple[dict[str, Any], Any]]


def colocated_engine_with(options: Callable[[], dict[str, Any]]) -> AbstractContextManager[Any]:
    """TRL takes no arguments for the engine that it starts. `options` is called once the model is known."""
    engine = getattr(vllm_generation, "LLM", None)
    if engine is None:  # vLLM is not installed
        return nullcontext()
    return patch.object(vllm_generation, "LLM", lambda **settings: engine(**settings, **options()))


def recording(trainer: Any, count: int) -> AbstractContextManager[list[Experience]]:
    """Wrap one turn of `count` prompts. Once the block ends, the list holds an experience for each, or none at all."""
    if trainer.use_vllm:
        record = _from_server if trainer.vllm_mode == "server" else _from_colocated
        return record(trainer.vllm_generation, count)
    if trainer.use_transformers_continuous_batching:
        warn_once("Continuous batching gives neither routes nor logprobs, so nothing is replayed or measured.")
        return nullcontext([])
    return _from_generate(language_model(trainer.model))


def unrecorded(prompt: Sequence[int], completion: Sequence[int]) -> Experience:
    logprobs = torch.full((len(completion),), torch.nan)
    return Experience(tokens=torch.tensor([*prompt, *completion]), prompt_length=len(prompt), logprobs=logprobs)


def episodes(turns: list[list[Experience]], prompts: list[list[int]], completions: list[list[int]]) -> list[Experience]:
    """One experience for each of TRL's rows. Each later turn holds, in order, only the rows that went on."""
    first, *later = turns
    rows = [[turn] for turn in first]
    lengths = [len(prompt) + len(completion) for prompt, completion in zip(prompts, completions, strict=True)]
    for turn in later:
        going_on = [row for row, length in zip(rows, lengths, strict=True) if len(row[-1].tokens) < length]
        for row, experience in zip(going_on, turn, strict=True):
            row.append(experience)
    # TRL cuts a last turn that overruns max_completion_length.
    return [join(row).truncate(length) for row, length in zip(rows, lengths, strict=True)]


def checked(recorded: list[Experience], prompts: list[list[int]], completions: list[list[int]]) -> list[Experience]:
    """A turn's experiences. Where there is none that has TRL's tokens, one with no logprobs stands in."""
    turn = []
    for index, (prompt, completion) in enumerate(zip(prompts, completions, strict=True)):
        is_same = bool(recorded) and recorded[index].tokens.tolist() == [*prompt, *completion]
        if recorded and not is_same:
            warn_once("TRL trains on other tokens than the sampler ran for some samples, so they are not replayed.")
        turn.append(recorded[index] if is_same else unrecorded(prompt, completion))
    return turn


@contextmanager
def _from_generate(model: Any) -> Iterator[list[Experience]]:
    """TRL wants the padded output. It also keeps the media itself, so `generate` is shown nothing but the prompts."""
    recorded: list[Experience] = []
    stock = model.generate

    def record(input_ids: Tensor, attention_mask: Tensor, **options: Any) -> Any:
        with patch.object(model, "generate", partial(stock, **options)), _listening(model, "generate") as calls:
            try:
                recorded.extend(generate(model, input_ids, attention_mask=attention_mask))
            except ReplayError as refusal:
                warn_once(f"This generation cannot be recorded, so nothing is replayed or measured. {refusal}")
        return calls[0][1] if calls else stock(input_ids=input_ids, attention_mask=attention_mask, **options)

    with patch.object(model, "generate", record):
        yield recorded


@contextmanager
def _from_colocated(generation: Any, count: int) -> Iterator[list[Experience]]:
    recorded: list[Experience] = []
    with _listening(generation.llm, "generate") as calls:
        yield recorded
    ((request, outputs),) = calls
    start = 0
    if generation.tensor_parallel_size > 1:  # each rank of the group holds the outputs of all
        start = sum(gather_json(count, generation.tp_group)[: torch.distributed.get_rank(generation.tp_group)])
    for output in outputs[start : start + count]:
        recorded += decode(output, request=request["sampling_params"], logprob_kind="processed")


@contextmanager
def _from_server(generation: Any, count: int) -> Iterator[list[Experience]]:
    """The main rank asks for all ranks' samples, and sends each its own."""
    recorded: list[Experience] = []
    client = getattr(generation, "vllm_client", None)
    with _listening(client, "_post") as posts, _listening(client, "generate") as calls:
        yield recorded
    everyones = on_every_rank(lambda: [] if client is None else _decoded(client, posts, calls[0][1]))
    bounds = pairwise(accumulate(gather_json(count), initial=0))
    shares = [everyones[start:end] for start, end in bounds] if everyones else [[]] * world_size()
    recorded += exchange(shares, [Experience, Placeholder, Sampling, Support, WeightSpan])[0]


def _decoded(client: Any, posts: Calls, output: dict[str, Any]) -> list[Experience]:
    mode = client.get_server_info()["model_config"]["logprobs_mode"]
    kind: Any = "processed" if mode.startswith("processed") else "raw"
    # Replies arrive in any order, and two samples may have the same tokens. But TRL hands on the lists themselves.
    by_list: dict[Any, Any] = {}
    for request, reply in posts:
        if choices := sorted(reply.get("choices", ()), key=lambda choice: choice["index"]):
            samples = decode(reply, request=request["json"], logprob_kind=kind)
            by_list |= {id(choice["token_ids"]): sample for choice, sample in zip(choices, samples, strict=True)}
    return [by_list[id(completion)] for completion in output["completion_ids"]]


@contextmanager
def _listening(owner: Any, method: str) -> Iterator[Calls]:
    """The keyword arguments and the result of each call, from any thread. No calls if `owner` is None."""
    calls: Calls = []
    original: Any = owner and getattr(owner, method)

    def listen(*args: Any, **kwargs: Any) -> Any:
        calls.append((kwargs, result := original(*args, **kwargs)))
        return result

    with nullcontext() if owner is None else patch.object(owner, method, listen):
        yield calls
