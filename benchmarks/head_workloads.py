"""The heads and supports that the head's benchmarks score, and every way of scoring them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor

from benchmarks import granite
from benchmarks.peers import load_peer
from benchmarks.timing import sized
from replay.logprobs import linear_logprobs
from replay.precision import emulated_half_matmuls
from replay.rollouts import Support

HIDDEN, VOCABULARY = sized((2048, 151_936), (32, 8192))

# Forward and backward. It returns the logprobs, then the gradients.
Step = Callable[[], tuple[Tensor, ...]]


@dataclass(frozen=True)
class Workload:
    hidden: Tensor
    weight: Tensor
    tokens: Tensor  # on the host
    support: Support | None

    def frozen(self) -> "Workload":
        return replace(self, weight=self.weight.detach())

    @property
    def gradient_bytes(self) -> int:
        return self.hidden.nbytes + self.weight.nbytes * self.weight.requires_grad

    @cached_property
    def upstream(self) -> Tensor:
        return torch.linspace(-1, 1, len(self.tokens), device=self.hidden.device)

    def loss(self, logprobs: Tensor) -> Tensor:
        return (logprobs * self.upstream).sum()

    def step(self, logprobs: Callable[[], Tensor]) -> Step:
        leaves = [leaf for leaf in (self.hidden, self.weight) if leaf.requires_grad]

        def run() -> tuple[Tensor, ...]:
            values = logprobs()
            return values.detach(), *torch.autograd.grad(self.loss(values), leaves)

        return run


@cache
def random_head(vocabulary: int, width: int, device: torch.device) -> Tensor:
    """Unit-variance hidden states give it logits of standard deviation 2."""
    generator = torch.Generator(device).manual_seed(0)
    weight = torch.empty(vocabulary, width, dtype=torch.bfloat16, device=device)
    return weight.normal_(std=2 / width**0.5, generator=generator).requires_grad_()


def workload(
    tokens: Tensor, support: Support | None, device: torch.device, vocabulary: int = VOCABULARY, width: int = HIDDEN
) -> Workload:
    generator = torch.Generator(device).manual_seed(1)
    hidden = torch.randn(len(tokens), width, generator=generator, device=device).bfloat16().requires_grad_()
    return Workload(hidden, random_head(vocabulary, width, device), tokens, support)


def zipf_workload(sizes: np.ndarray, device: torch.device) -> Workload:
    """The id of rank r has probability proportional to 1/r, and ranks are scattered over the vocabulary."""
    random = np.random.default_rng(0)
    cumulative, id_of_rank = np.cumsum(1 / np.arange(1, VOCABULARY + 1)), random.permutation(VOCABULARY)
    rows = []
    for size in sizes:
        draws = np.searchsorted(cumulative, random.random(3 * size + 32) * cumulative[-1])
        rows.append(id_of_rank[draws[np.sort(np.unique(draws, return_index=True)[1])[:size]]])
    tokens = torch.tensor([random.choice(row) for row in rows])
    return workload(tokens, Support(np.concatenate(rows), sizes), device)


def standard_workload(tokens: int, device: torch.device) -> Workload:
    """Half the rows have one member and the others 2 to 64, for a mean of 17."""
    random = np.random.default_rng(0)
    return zipf_workload(np.where(random.permutation(tokens) % 2, random.integers(2, 65, tokens), 1), device)


def granite_workload(device: torch.device) -> Workload:
    """The supports that vLLM recorded for Granite, on a random head of its shape."""
    samples = granite.experiences()[: sized(None, 2)]
    tokens = torch.cat([each.tokens[each.prompt_length :] for each in samples])
    support = Support(*(torch.cat([getattr(each.support, name) for each in samples]) for name in ("ids", "counts")))
    return workload(tokens, support, device, vocabulary=49_155, width=sized(1024, HIDDEN))


def ours(work: Workload, hinted: bool = False) -> Step:
    score = partial(linear_logprobs, support=work.support, loss_hint=work.loss if hinted else None)
    return work.step(lambda: score(work.hidden, work.weight, work.tokens).logprobs)


def at_full_speed(step: Step, device: torch.device) -> Step:
    """On a CPU without bf16 instructions, torch's own bf16 products would slow a dense baseline up to a hundredfold."""
    with emulated_half_matmuls(device):
        torch.zeros(1)  # a dispatch mode's first operation imports the compiler, which must not be timed

    def run() -> tuple[Tensor, ...]:
        with emulated_half_matmuls(device):
            return step()

    return run


def matmul_then_gather(work: Workload) -> Step:
    assert work.support is not None
    device, counts = work.hidden.device, work.support.counts
    present = torch.arange(int(counts.max())) < counts[:, None]
    ids = torch.zeros(present.shape, dtype=torch.long).masked_scatter(present, work.support.ids.long())
    sampled = ((ids == work.tokens[:, None]) & present).int().argmax(1, keepdim=True).to(device)
    ids, absent = ids.to(device), ~present.to(device)

    def logprobs() -> Tensor:
        members = (work.hidden @ work.weight.T).gather(1, ids).float().masked_fill(absent, -torch.inf)
        return members.log_softmax(1).gather(1, sampled)[:, 0]

    return at_full_speed(work.step(logprobs), device)


def plain_log_softmax(logits: Tensor, tokens: Tensor) -> Tensor:
    """Like ours, it computes the entropy without gradient."""
    logprobs = logits.float().log_softmax(1)
    with torch.no_grad():
        logprobs.exp().mul_(logprobs).sum(1)
    return logprobs.gather(1, tokens[:, None])[:, 0]


def plain(work: Workload) -> Step:
    tokens = work.tokens.to(work.hidden.device)
    return at_full_speed(work.step(lambda: plain_log_softmax(work.hidden @ work.weight.T, tokens)), work.hidden.device)


def skyrl(work: Workload) -> Step:
    assert work.support is not None
    module = load_peer("skyrl.backends.skyrl_train.utils.sample_support_replay")
    device, rows = work.hidden.device, len(work.tokens)
    offsets = torch.nn.functional.pad(work.support.counts.cumsum(0), (1, 0))
    segments = torch.tensor([0, rows])
    support = module.PackedRaggedTensor(
        [work.support.ids.to(device)], offsets.to(device).int(), segments.to(device).int()
    )
    arguments = (work.hidden, work.tokens.to(device), support, torch.arange(rows, device=device))
    options = {"vocab_start_index": 0, "vocab_end_index": len(work.weight), "tp_group": None, "compute_entropy": True}
    # 1,024 is SkyRL's default chunk.
    return work.step(
        lambda: (
            module.sample_support_scores(*arguments, **options, lm_head_weight=work.weight, chunk_size=1024).logprobs
        )
    )


def trl(work: Workload) -> Step:
    """With the arguments that TRL's trainers pass."""
    function = load_peer("trl.kernels.chunked_logprob").ChunkedLogProbFunction
    arguments = (
        work.hidden,
        work.weight,
        None,
        work.tokens.to(work.hidden.device),
        1.0,
        32_768,
        None,
        1.0,
        ("entropy",),
    )
    return at_full_speed(work.step(lambda: function.apply(*arguments)[0]), work.hidden.device)


def liger(work: Workload) -> Step:
    module = load_peer("liger_kernel.ops.fused_linear_scaled_cross_entropy")
    function, tokens = module.LigerFusedLinearScaledCrossEntropyFunction, work.tokens.to(work.hidden.device)
    step = work.step(lambda: -function.apply(work.hidden, work.weight, tokens, return_entropy=True)[0])
    return at_full_speed(step, work.hidden.device)


def check_equal(ours: tuple[Tensor, ...], theirs: tuple[Tensor, ...]) -> None:
    """Equal as far as the baselines' bf16 logits, and SkyRL's bf16 sums of thousands of terms, allow."""
    for mine, other, tolerance in zip(ours, theirs, (0.01, 0.1, 0.1), strict=False):
        pieces = zip(mine.split(4096), other.split(4096), strict=True)
        squares = sum(torch.stack([(a.float() - b).square().sum(), a.float().square().sum()]) for a, b in pieces)
        error = float(squares[0] / squares[1]) ** 0.5
        if not error < tolerance:
            raise AssertionError(f"Results of shape {list(mine.shape)} differ by {error:.1%}.")
