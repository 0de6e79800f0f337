"""The head, forward and backward: `python -m benchmarks head[:PART]`."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from torch import Tensor

from benchmarks import head_workloads as heads
from benchmarks.head_workloads import Step, Workload
from benchmarks.peers import PeerMissing
from benchmarks.timing import MEGABYTE, Row, duration, peak_memory, side_by_side, sized, timed
from replay.logprobs import token_logprobs

DENSE, SKYRL, PLAIN = "full matmul, then gather", "SkyRL 0.5 `sample_support_scores`", "plain `log_softmax`"
# A step this slow is timed once: its warm-up is lost in the noise, and repeats would take minutes.
SLOW_SECONDS = 4


def race(ours: Step, theirs: Step, device: torch.device) -> tuple[float, float]:
    """Both times, once the results are known to agree."""
    (our_time, our_result), (their_time, their_result) = timed(ours, device), timed(theirs, device)
    heads.check_equal(our_result, their_result)
    del our_result, their_result
    steps = {"ours": (ours, our_time), "theirs": (theirs, their_time)}
    quick = {name: step for name, (step, first) in steps.items() if device.type != "cpu" or first < SLOW_SECONDS}
    medians = side_by_side(quick, device, rounds=11 if our_time + their_time < SLOW_SECONDS else 3, warmups=0)
    return medians.get("ours", our_time), medians.get("theirs", their_time)


def against(name: str, work: Workload, label: str, baseline: Callable[[Workload], Step], target: float | None) -> Row:
    try:
        theirs = baseline(work)
    except PeerMissing as reason:
        return Row.skipped(name, label, f"{target:g}x" if target else "", str(reason))
    return Row.speedup(name, label, *race(heads.ours(work), theirs, work.hidden.device), target)


def standard(device: torch.device) -> tuple[Workload, str]:
    tokens = sized(4096 if device.type == "cpu" else 32_768, 128)
    return heads.standard_workload(tokens, device), f"Support logprobs, {tokens:,} tokens"


def extra_memory(step: Step, gradient_bytes: int, device: torch.device) -> float:
    return (peak_memory(step, device) - gradient_bytes) / MEGABYTE


def dense(device: torch.device) -> Iterator[Row]:
    work, name = standard(device)
    yield against(f"{name}, trainable head", work, DENSE, heads.matmul_then_gather, 100 if device.type == "cpu" else 30)


def sparse(device: torch.device) -> Iterator[Row]:
    trainable, name = standard(device)
    for work, head, target in ((trainable, "trainable", 4), (trainable.frozen(), "frozen", 2)):
        yield against(f"{name}, {head} head", work, SKYRL, heads.skyrl, target)
    small = heads.standard_workload(sized(4096, 128), device)
    for work, head in ((small, "trainable"), (small.frozen(), "frozen")):
        extra = extra_memory(heads.ours(work), work.gradient_bytes - work.hidden.nbytes, device)
        name = f"Extra memory of support logprobs, 4,096 tokens, {head} head"
        yield Row(name, "inputs plus the weight gradient", "under 100 MB", f"{extra:.0f} MB", extra < 100)


def bandwidth(device: torch.device) -> Iterator[Row]:
    """The floor reads each needed row of both inputs once per direction, and writes both gradients."""
    if device.type == "cpu":
        return
    work, name = standard(device)
    assert work.support is not None
    counts = work.support.counts
    live_ids = work.support.ids[(counts > 1).repeat_interleave(counts)]
    traffic = 2 * (len(live_ids.unique()) + int((counts > 1).sum())) * work.weight[0].nbytes + work.gradient_bytes
    source, copy = work.weight.detach(), torch.empty_like(work.weight)
    step = heads.ours(work)
    busy, floor = gpu_seconds(step), gpu_seconds(lambda: copy.copy_(source)) * traffic / (2 * source.nbytes)
    wall = side_by_side({"ours": step}, device)["ours"]
    times = f"{duration(busy)} on the GPU against {duration(floor)}; {duration(wall)} with the host's planning"
    measured = f"{busy / floor:.1f}x ({times})"
    yield Row(f"{name}, trainable head", "memory-bandwidth floor", "within 2x", measured, busy <= 2 * floor)


def gpu_seconds(work: Callable[[], object]) -> float:
    """Queued behind other work, as the head is behind the decoder, so that the GPU never waits for the host."""
    times = []
    for _ in range(7):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(10**8)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) / 1e3)
    return float(np.median(times))


def granite(device: torch.device) -> Iterator[Row]:
    work, name = heads.granite_workload(device), "Support logprobs, real Granite supports"
    yield against(f"{name}, trainable head", work, DENSE, heads.matmul_then_gather, None)
    yield against(f"{name}, trainable head", work, SKYRL, heads.skyrl, None)
    yield against(f"{name}, frozen head", work.frozen(), SKYRL, heads.skyrl, None)


def top_k(device: torch.device) -> Iterator[Row]:
    work = heads.zipf_workload(np.full(*sized((4096, 512), (128, 16))), device)
    yield against("Support logprobs, top-k 512, 4,096 tokens, trainable head", work, SKYRL, heads.skyrl, None)


def scaling(device: torch.device) -> Iterator[Row]:
    """With a frozen head, since the weight gradient's fixed cost would hide any growth."""
    sizes = sized((4096, 40_960), (64, 640))
    steps = {str(tokens): heads.ours(heads.standard_workload(tokens, device).frozen()) for tokens in sizes}
    times = list(side_by_side(steps, device, rounds=5).values())
    memory = [peak_memory(step, device) for step in steps.values()]
    growth = [large / small for small, large in (times, memory)]
    measured = f"{growth[0]:.1f}x the time, {growth[1]:.1f}x the memory"
    yield Row("Support logprobs, 40,960 tokens", "4,096 tokens", "linear", measured, max(growth) <= 12)


def unrestricted(device: torch.device) -> tuple[Workload, str]:
    """Fewer tokens than the other rows, or the baseline's copies of the logits would not fit in memory."""
    tokens = sized(2048 if device.type == "cpu" else 8192, 768)
    ids = torch.randint(heads.VOCABULARY, (tokens,), generator=torch.Generator().manual_seed(0))
    return heads.workload(ids, None, device), f"Full-vocabulary logprobs and entropy, {tokens:,} tokens"


def against_plain(name: str, work: Workload, ours: Step, theirs: Step, target: float | None = 1) -> Iterator[Row]:
    memory, device = {}, work.hidden.device

    def noting_memory(step: Step) -> Step:
        """The first call measures memory too, which spares a CPU a minute of repeating it."""

        def run() -> tuple[Tensor, ...]:
            if step in memory:
                return step()
            results: list[tuple[Tensor, ...]] = []
            memory[step] = extra_memory(lambda: results.append(step()), work.gradient_bytes, device)
            return results[0]

        return run

    yield Row.speedup(name, PLAIN, *race(noting_memory(ours), noting_memory(theirs), device), target)
    share = memory[ours] / memory[theirs]
    measured = f"{share:.1%} ({memory[ours]:,.0f} MB against {memory[theirs]:,.0f} MB)"
    yield Row("Its activation memory", PLAIN, "a tenth", measured, share <= 0.1)


def full_trainable(device: torch.device) -> Iterator[Row]:
    work, name = unrestricted(device)
    name = f"{name}, trainable head, with `loss_hint`"
    yield from against_plain(name, work, heads.ours(work, hinted=True), heads.plain(work))


def full_unhinted(device: torch.device) -> Iterator[Row]:
    """Four products against three: the cost of a loss that is not per token."""
    work, name = unrestricted(device)
    yield from against_plain(f"{name}, trainable head, any loss", work, heads.ours(work), heads.plain(work), None)


def full_frozen(device: torch.device) -> Iterator[Row]:
    work, name = unrestricted(device)
    work = work.frozen()
    yield from against_plain(f"{name}, frozen head", work, heads.ours(work), heads.plain(work))


def full_from_logits(device: torch.device) -> Iterator[Row]:
    work, name = unrestricted(device)
    logits = torch.empty(len(work.tokens), heads.VOCABULARY, dtype=torch.bfloat16, device=device)
    given = Workload(logits.normal_(std=2).requires_grad_(), work.weight.detach(), work.tokens.to(device), None)
    ours = given.step(lambda: token_logprobs(logits, given.tokens).logprobs)
    theirs = given.step(lambda: heads.plain_log_softmax(logits, given.tokens))
    yield from against_plain(f"{name}, from logits", given, ours, theirs)


def full_peers(device: torch.device) -> Iterator[Row]:
    """Their kernels are for GPUs."""
    if device.type != "cpu":
        work, name = unrestricted(device)
        yield against(f"{name}, trainable head", work, "TRL 1.20 `ChunkedLogProbFunction`", heads.trl, 1)
        yield against(f"{name}, trainable head", work, "Liger 0.8 fused linear cross-entropy", heads.liger, 1)


def run(device: torch.device | str) -> Iterator[Callable[[], Iterator[Row]]]:
    over_supports = (dense, sparse, bandwidth, granite, top_k, scaling)
    for part in (*over_supports, full_trainable, full_unhinted, full_frozen, full_from_logits, full_peers):
        yield partial(part, torch.device(device))
