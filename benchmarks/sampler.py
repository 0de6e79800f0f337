"""The embedded sampler, recording routes and supports, beside transformers' two ways to generate, which record nothing.

All sides get the same random-weight model, dtype, sampling settings and prompts. Each completion has a set length,
drawn from a log-normal distribution, so that all sides also generate the same number of tokens. A baseline tries each
of its settings, and the fastest is then timed by turns with the sampler.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import ContinuousBatchingConfig, GenerationConfig

from benchmarks.models import granite_shaped
from benchmarks.timing import Row, side_by_side, sized, timed
from replay import Sampling
from replay.samplers import Request, SamplerConfig, build_sampler
from replay.samplers.config import EmbeddedConfig

SAMPLING: dict[str, Any] = {"temperature": 1.0, "top_k": 50, "top_p": 0.95}
GROUP_SIZE, ROUNDS = 8, 3
NEVER = 10**9  # as the stop token
# A twelfth of the layers, and of the vocabulary too, so that drawing a token keeps its share of a step.
ON_A_CPU: dict[str, Any] = {"num_hidden_layers": 2, "vocab_size": 4096}


class Workload(NamedTuple):
    prompts: list[list[int]]
    lengths: list[int]


Generate = Callable[[Workload], list[int]]  # gives the completions' lengths
Baseline = Callable[[Any], AbstractContextManager[Generate]]


def run(device: str) -> Iterator[Callable[[], Row]]:
    yield partial(generate, device)
    yield partial(continuous_batching, device)
    if _is_gpu(device):  # last, since compiling can take minutes
        yield partial(compiled_generate, device)


def generate(device: str) -> Row:
    settings: dict[str, Baseline] = {"dynamic cache": _generate, "static cache": partial(_generate, static=True)}
    if _is_gpu(device):
        settings["dynamic cache, grouped experts"] = partial(_generate, grouped=True)
    return _compare("`generate`", settings, device)


def compiled_generate(device: str) -> Row:
    settings = {"static cache, grouped experts": partial(_generate, static=True, grouped=True, compiled=True)}
    return _compare("`generate` under `torch.compile`", settings, device)


def continuous_batching(device: str) -> Row:
    # Without a flash kernel, each query is scored against the keys of the whole batch, so a smaller one can be faster.
    graphs = " and CUDA graphs" if _is_gpu(device) else ""
    settings = {
        f"batches of {size}{graphs}": partial(_continuous_batching, max_requests_per_batch=size)
        for size in ((256, 64) if _is_gpu(device) else (32, 16, 8))
    }
    if _is_gpu(device):
        settings["batches of 256"] = partial(_continuous_batching, max_requests_per_batch=256, use_cuda_graph=False)
    return _compare("continuous batching", settings, device)


def _compare(name: str, settings: Mapping[str, Baseline], device: str) -> Row:
    model = granite_shaped(device, **({} if _is_gpu(device) else ON_A_CPU))
    # Each round has its own prompts, so that no prefix cache carries over.
    warm_up, trial, *rounds = (_workload(seed, model.config.vocab_size, device) for seed in range(ROUNDS + 3))
    if _is_gpu(device):
        trial = trial._replace(lengths=[1 + length // 4 for length in trial.lengths])
    seconds = {}
    for label, baseline in settings.items() if len(settings) > 1 else ():
        try:
            with baseline(model) as theirs:
                theirs(warm_up._replace(lengths=[2] * len(warm_up.lengths)))
                seconds[label] = timed(partial(theirs, trial), device)[0]
        except RuntimeError as error:
            print(f"{name} does not run with {label}: {error}", file=sys.stderr)
    print(f"{name}, seconds by setting: {seconds}", file=sys.stderr)
    best = min(settings, key=lambda label: seconds.get(label, np.inf))

    with _embedded(model) as ours, settings[best](model) as theirs:
        contenders = {"ours": _on_each(ours, rounds), "theirs": _on_each(theirs, rounds)}
        times = side_by_side(contenders, device, rounds=ROUNDS, warmups=1)
    prompts, lengths = rounds[0]
    work = (
        f"Sampling {sum(lengths):,} tokens with routes and supports, {GROUP_SIZE} completions for each of "
        f"{len(prompts) // GROUP_SIZE} prompts of about {np.mean(list(map(len, prompts))):.0f} tokens; "
        f"{model.config.num_hidden_layers} layers of Granite's shape, {model.config.vocab_size:,} ids, "
        f"{str(model.dtype).removeprefix('torch.')}"
    )
    choice = f" (the fastest of {len(seconds)} settings)" if len(seconds) > 1 else ""
    return Row.speedup(work, f"{name}, {best}{choice}", times["ours"], times["theirs"], target=1)


def _workload(seed: int, vocabulary: int, device: str) -> Workload:
    """Groups of equal prompts. Only the prompts' ids depend on `seed`."""
    groups, prompt, median = sized((32, 128, 96) if _is_gpu(device) else (4, 48, 24), (2, 8, 4))
    sizes, ids = np.random.default_rng(0), np.random.default_rng(seed)
    prompts = [ids.integers(1, vocabulary, size).tolist() for size in sizes.integers(prompt // 2, 2 * prompt, groups)]
    lengths = sizes.lognormal(np.log(median), 0.6, groups * GROUP_SIZE).clip(1, 3 * median).astype(int).tolist()
    return Workload([prompt for prompt in prompts for _ in range(GROUP_SIZE)], lengths)


def _on_each(contender: Generate, workloads: list[Workload]) -> Callable[[], None]:
    remaining = iter(workloads)

    def call() -> None:
        workload = next(remaining)
        if contender(workload) != workload.lengths:
            raise RuntimeError("A contender generated other lengths than it was asked for.")

    return call


@contextmanager
def _embedded(model: Any) -> Iterator[Generate]:
    def call(workload: Workload) -> list[int]:
        requests = [
            Request(prompt=prompt, sampling=Sampling(**SAMPLING), max_new_tokens=length, seed=seed)
            for seed, (prompt, length) in enumerate(zip(*workload, strict=True))
        ]
        samples = [each for each in sampler.generate(requests) if each and each.routed_experts is not None]
        return [len(each.support) for each in samples if each.support is not None]

    config = SamplerConfig(embedded=EmbeddedConfig(precision="fp32" if model.dtype == torch.float32 else "bf16"))
    with build_sampler(config, model, stop_token_ids=[]) as sampler:
        sampler.push(model, 0)
        yield call


@contextmanager
def _generate(model: Any, *, static: bool = False, grouped: bool = False, compiled: bool = False) -> Iterator[Generate]:
    def call(workload: Workload) -> list[int]:
        ids = pad_sequence(list(map(torch.tensor, workload.prompts)), True, 0, "left").to(model.device)
        ends = ids.shape[1] + torch.tensor(workload.lengths, device=model.device)
        output = model.generate(
            ids,
            attention_mask=(ids != 0).long(),
            generation_config=_generation_config(
                max_new_tokens=max(workload.lengths),
                cache_implementation="static" if static else None,
                disable_compile=not compiled,
            ),
            stopping_criteria=[lambda ids, scores, **_: ids.shape[1] >= ends],
        )
        return (ends.clamp(max=output.shape[1]) - ids.shape[1]).tolist()

    # On a GPU, transformers 5.17 decodes with a copy of the experts' weights for each token, unless this stops it.
    with patch.object(model, "set_experts_implementation") if grouped else nullcontext():
        yield call


@contextmanager
def _continuous_batching(model: Any, **settings: Any) -> Iterator[Generate]:
    """`generate_batch` has one length for all, so this drives its manager, which also stays warm between rounds."""

    def call(workload: Workload) -> list[int]:
        names = [manager.add_request(prompt, max_new_tokens=n) for prompt, n in zip(*workload, strict=True)]
        lengths: dict[str, int] = {}
        while len(lengths) < len(names):
            if (result := manager.get_result(timeout=1)) is not None and not result.error:
                lengths[result.request_id] = len(result.generated_tokens)
            elif result is not None or not manager.is_running():
                raise RuntimeError(f"Continuous batching stopped: {result and result.error}")
        return [lengths[name] for name in names]

    on_gpu = _is_gpu(model.device)
    page = "page_size" if "page_size" in {field.name for field in fields(ContinuousBatchingConfig)} else "block_size"
    # Only whole pages of a prompt are shared, so they are small.
    sizes = {page: 16, "num_blocks": 16_384 if on_gpu else 1024, "max_batch_tokens": 2048 if on_gpu else 512}
    config = ContinuousBatchingConfig(**sizes | {"use_cuda_graph": on_gpu} | settings)
    with model.continuous_batching_context_manager(_generation_config(), continuous_batching_config=config) as manager:
        yield call


def _generation_config(**settings: Any) -> GenerationConfig:
    return GenerationConfig(do_sample=True, eos_token_id=NEVER, pad_token_id=0, **SAMPLING, **settings)


def _is_gpu(device: torch.device | str) -> bool:
    return torch.device(device).type == "cuda"
