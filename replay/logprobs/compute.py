"""The two entry points."""

from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, ParamSpec

import torch
from torch import Tensor

from replay.logprobs import arguments
from replay.logprobs.adjustments import LogitAdjustments
from replay.logprobs.plan import Plan
from replay.logprobs.results import Logprobs
from replay.logprobs.scorer import Scorer
from replay.logprobs.self_check import kernels_usable
from replay.logprobs.shaping import Shaping
from replay.logprobs.tensors import compute_dtype
from replay.logprobs.truncation import Truncation

if TYPE_CHECKING:
    from replay.rollouts import Support

Arguments = ParamSpec("Arguments")


def _never_compiled(function: Callable[Arguments, Logprobs]) -> Callable[Arguments, Logprobs]:
    """Planning reads host arrays, on which a compiled caller would specialise anew for every batch.

    `torch.compiler.disable` would import the compiler, which takes seconds, for eager callers too.
    """
    hidden_from_compiler = torch._disable_dynamo(function)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Logprobs:
        return (hidden_from_compiler if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


@_never_compiled
def token_logprobs(
    logits: Tensor,
    tokens: Tensor,
    *,
    support: "Support | None" = None,
    temperature: float | Tensor = 1.0,
    logit_transform: Callable[[Tensor], Tensor] | None = None,
    entropy_grad: bool = False,
    restrict: bool = True,
    replayed: Tensor | None = None,
    adjustments: LogitAdjustments | None = None,
    truncation: Truncation | None = None,
) -> Logprobs:
    """Score `tokens` under `softmax(logits / temperature)`, restricted to each row's recorded support.

    The arithmetic is fp32 (float64 for float64 logits) whatever the autocast state. Logits outside a support get no
    gradient, and a support of one gives logprob 0 and entropy 0.

    Args:
        logits: `[N, V]` or `[B, C, V]`. -inf bans a token.
        tokens: `[N]` or `[B, C]`. With a support, keep them on the host: they are checked against it there.
        support: One row per token, in row-major order. Empty rows and top-k heads take the full vocabulary.
        temperature: A number, or a tensor of one per token or per sequence.
        logit_transform: The model's element-wise, parameter-free step after its head, such as a softcap.
        entropy_grad: Give `.entropy` a gradient.
        restrict: `False` treats every support as a head: the softmax is full, and members are still reported.
        replayed: One host bool per token, overriding `support.replayed`, for batches that mix masks and heads.
        adjustments: Penalties and logit bias, applied after the transform and before temperature.
        truncation: Top-k, top-p and min-p to rebuild on the rows that no support restricts.

    Raises:
        ReplayError: Shapes disagree, an id is outside the vocabulary, or a token is outside its replayed support.
    """
    arguments.check_logits(logits, tokens)
    arguments.check_row_counts(tokens, support=support, adjustments=adjustments, truncation=truncation)
    restricts = arguments.restricted_rows(tokens, support, restrict, replayed)
    plan = Plan(tokens.reshape(-1), support, restricts, logits.shape[-1], logits.device)
    scale = arguments.inverse_temperatures(temperature, tokens.shape, compute_dtype(logits), logits.device)
    shaping = Shaping(logit_transform, None if adjustments is None else adjustments.to(logits.device), scale)
    use_kernels = kernels_usable(logits.device, logits.dtype, logits.dtype)
    return Scorer(tokens.shape, plan, shaping, truncation, entropy_grad, use_kernels).from_logits(logits)


@_never_compiled
def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    tokens: Tensor,
    *,
    support: "Support | None" = None,
    temperature: float | Tensor = 1.0,
    bias: Tensor | None = None,
    logit_transform: Callable[[Tensor], Tensor] | None = None,
    entropy_grad: bool = False,
    restrict: bool = True,
    replayed: Tensor | None = None,
    adjustments: LogitAdjustments | None = None,
    truncation: Truncation | None = None,
) -> Logprobs:
    """`token_logprobs` of `hidden @ weight.T + bias`, without ever holding those logits.

    A row with a support computes only its members' logits; other rows go through the vocabulary in tiles. Logits are
    never rounded to the inputs' precision. `hidden`, `weight` and `bias` always join the graph, even when every row
    has a support of one, so that distributed ranks all get a gradient.

    Args:
        hidden: `[N, D]` or `[B, C, D]`, the head's input.
        weight: `[V, D]`. Backward reads it again and keeps no copy, so it may be freed and refilled in between.
        tokens: `[N]` or `[B, C]`.
        bias: `[V]`.

    The other arguments and the errors are those of `token_logprobs`.
    """
    arguments.check_head(hidden, weight, bias, tokens)
    arguments.check_row_counts(tokens, support=support, adjustments=adjustments, truncation=truncation)
    restricts = arguments.restricted_rows(tokens, support, restrict, replayed)
    plan = Plan(tokens.reshape(-1), support, restricts, len(weight), hidden.device)
    scale = arguments.inverse_temperatures(temperature, tokens.shape, compute_dtype(hidden, weight), hidden.device)
    shaping = Shaping(logit_transform, None if adjustments is None else adjustments.to(hidden.device), scale)
    use_kernels = kernels_usable(hidden.device, hidden.dtype, weight.dtype, weight.shape[1])
    scorer = Scorer(tokens.shape, plan, shaping, truncation, entropy_grad, use_kernels)
    return scorer.from_head(hidden.flatten(0, -2), weight, bias)
