"""A whole LoRA step of our trainer, with all replay on, against TRL's `GRPOTrainer` at its fastest.

Both get the same rollouts, the same tensors as frozen weights, and the same adapters. Both compute every sequence.
"""

import statistics
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import replay
from benchmarks import granite
from benchmarks.models import GRANITE, fast_dtype, granite_shaped, saved
from benchmarks.timing import MEGABYTE, Reading, Row, duration, measuring, rehearsing, side_by_side, sized
from benchmarks.training import ADAPTERS, TRAINED, stepping
from trainers.policy import Policy

# By device. TRL needs sizes that divide the number of sequences.
SHORT_MICRO_BATCHES = {"cpu": (2, 4, 8, 16), "cuda": (8, 16, 32, 64)}
SHORT_MICRO_TOKENS = {"cpu": 1024, "cuda": 16_384}
LONG_MICRO_BATCHES = {"cpu": (1, 2, 4), "cuda": (2, 4, 8, 16)}
LONG_COUNT_AND_MEDIAN = {"cpu": (8, 1000), "cuda": (32, 1500)}
SMALLER = "an eighth of Granite's layers and vocabulary"


def run(device: str) -> list[Callable[[], Row | Iterator[Row]] | Row]:
    try:
        import benchmarks.trl_baseline  # noqa: F401
    except ImportError as error:
        reason = f"{error}; install the `trl` extra, or see `make wheels`"
        return [Row.skipped("A training step", "TRL's `GRPOTrainer`", "3x and 1.3x", reason), partial(forcing, device)]
    return [partial(short, device), partial(long, device), partial(forcing, device)]


def short(device: str) -> Iterator[Row]:
    """The shipped rollouts, in which the prompts are more than half of the tokens."""
    from benchmarks.trl_baseline import Baseline

    kind, (model, name, label) = torch.device(device).type, _granite(device)
    rollouts = granite.fitted(granite.experiences()[: sized(None, 12)], model.config)
    budget = f"batch.micro_tokens={SHORT_MICRO_TOKENS[kind]}"
    with name as folder, stepping(device, folder, model.dtype, *TRAINED["LoRA"], budget) as (policy, step):
        _share_weights(model, policy)
        step(rollouts[: granite.GROUP_SIZE])  # checks the model, once
        baseline = trial = Baseline(model, ADAPTERS, rollouts)
        if kind == "cpu":  # Each trial of the whole model would take minutes.
            smaller = _smaller_granite(device)
            trial = Baseline(smaller, ADAPTERS, granite.fitted(rollouts, smaller.config))
        settings = trial.fastest(sized(SHORT_MICRO_BATCHES[kind], (4,)))
        ours = {"all": partial(step, rollouts), "lean": partial(step, rollouts, "batch.skip_idle=true")}
        results = _by_turns(baseline, settings, ours, rounds=1 if kind == "cpu" else 7, memory=False)
    against = _label(settings) + (f" (chosen on {SMALLER})" if kind == "cpu" else "")
    work = f"Step on the {len(rollouts)} Granite rollouts, {label}, LoRA, {_name(model.dtype)}"
    yield Row.speedup(work, against, results["all"].seconds, results["trl"].seconds, target=3)
    batch = replay.collate(rollouts)
    idle = int((replay.group_advantages(batch.rewards, batch.groups) == 0).sum())
    work = f"The same without the {idle} sequences that have no advantage"
    yield Row.speedup(work, "our step on all of them", results["lean"].seconds, results["all"].seconds)


def long(device: str) -> Iterator[Row]:
    """Our passes hold no more tokens than TRL's largest, so that neither side buys speed with memory."""
    from benchmarks.trl_baseline import Baseline

    kind = torch.device(device).type
    model, label = (_smaller_granite(device), SMALLER) if kind == "cpu" else (granite_shaped(device), "Granite's shape")
    rollouts = granite.fitted(granite.long_experiences(*sized(LONG_COUNT_AND_MEDIAN[kind], (4, 40))), model.config)
    lengths = sorted(len(each.tokens) for each in rollouts)
    with saved(model) as folder, stepping(device, folder, model.dtype, *TRAINED["LoRA"]) as (policy, step):
        _share_weights(model, policy)
        step(granite.fitted(granite.experiences()[: granite.GROUP_SIZE], model.config))
        baseline = Baseline(model, ADAPTERS, rollouts)
        settings = baseline.fastest(sized(LONG_MICRO_BATCHES[kind], (1, 2)))
        ours = {"ours": partial(step, rollouts, f"batch.micro_tokens={sum(lengths[-settings.micro_batch :])}")}
        results = _by_turns(baseline, settings, ours, rounds=2 if kind == "cpu" else 3, memory=True)
    ours, theirs = results["ours"], results["trl"]
    work = f"Step on {len(lengths)} sequences of {lengths[0]:,} to {lengths[-1]:,} tokens with short prompts"
    work += f", {label}, random weights, LoRA, {_name(model.dtype)}"
    yield Row.speedup(work, _label(settings), ours.seconds, theirs.seconds, target=1.3)
    measured = (
        f"{ours.peak / theirs.peak:.2f}x ({ours.peak / MEGABYTE:,.0f} MB against {theirs.peak / MEGABYTE:,.0f} MB)"
    )
    yield Row("Its peak memory, beyond the weights", "the same", "no more", measured, ours.peak <= theirs.peak)


def forcing(device: str) -> Row:
    on_cpu = torch.device(device).type == "cpu"
    stock, label = (_smaller_granite(device), SMALLER) if on_cpu else (granite_shaped(device), "Granite's shape")
    rollouts = granite.fitted(granite.experiences()[: 2 if on_cpu else None], stock.config)
    model, tokens = get_peft_model(stock, LoraConfig(**ADAPTERS)), replay.collate(rollouts).to(device).input_ids

    def plain() -> None:
        model(input_ids=tokens, logits_to_keep=1, use_cache=False).logits.sum().backward()

    with replay.record_routes(model) as recorded:
        plain()
    routes = recorded.routes.cpu()  # its own, so that the experts do the same work on both sides

    def forced() -> None:
        with replay.force_routes(model, routes):
            plain()

    times = side_by_side({"plain": plain, "forced": forced}, device, rounds=21)
    extra = times["forced"] / times["plain"] - 1
    measured = f"{extra:+.1%} ({duration(times['forced'])} against {duration(times['plain'])})"
    work = f"Forcing routes, forward and backward on {tokens.numel():,} tokens, {label}"
    return Row(work, "the stock model", "under 2% more", measured, extra < 0.02)


def _by_turns(
    baseline: Any, settings: Any, ours: dict[str, Callable[[], Any]], rounds: int, memory: bool
) -> dict[str, Reading]:
    """The median time of "trl" and each of `ours`, and the peak of one more round if `memory` is wanted."""
    device = baseline.model.device
    warmups, rounds = sized((int(device.type == "cuda"), rounds), (0, 1))
    readings: dict[str, list[Reading]] = {name: [] for name in ours}

    def our_turn(with_memory: bool) -> None:
        for name, step in ours.items():
            with measuring(device, with_memory) as reading:
                step()
            readings[name].append(reading)

    readings["trl"] = baseline.steps(settings, [False] * (warmups + rounds) + [True] * memory, our_turn)
    return {
        name: Reading(statistics.median(each.seconds for each in taken[warmups:][:rounds]), taken[-1].peak)
        for name, taken in readings.items()
    }


def _granite(device: str) -> tuple[Any, AbstractContextManager[str], str]:
    """The model, where our trainer can load it from, and which weights it has."""
    if not rehearsing():
        with suppress(OSError):
            model = AutoModelForCausalLM.from_pretrained(granite.MODEL, dtype=fast_dtype(device))
            return model.to(device), nullcontext(granite.MODEL), "real weights"
    model = granite_shaped(device)
    return model, saved(model), "random weights"


def _smaller_granite(device: str) -> Any:
    """The vocabulary shrinks with the depth, so that the head keeps its share of the work."""
    return granite_shaped(device, **{key: GRANITE[key] // 8 for key in ("num_hidden_layers", "vocab_size")})


def _share_weights(model: Any, policy: Policy) -> None:
    frozen = [each for each in policy.model.parameters() if not each.requires_grad]
    for theirs, ours in zip(model.parameters(), frozen, strict=True):
        assert theirs.dtype == ours.dtype and torch.equal(theirs, ours)
        theirs.data = ours.data


def _label(settings: Any) -> str:
    return f"TRL {version('trl')} `GRPOTrainer`, {settings}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
