"""The two entry points, and the step they share: send each row down its path and put the results together."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from replay.logprobs import arguments
from replay.logprobs.adjustments import LogitAdjustments
from replay.logprobs.dots import member_logits
from replay.logprobs.full import FullScores, FullSoftmax
from replay.logprobs.plan import Plan
from replay.logprobs.restricted import support_softmax
from replay.logprobs.results import Logprobs
from replay.logprobs.shaping import Shaping
from replay.logprobs.sources import GivenLogits, LinearHead, unravel
from replay.logprobs.tensors import compute_dtype, to_device, without_autocast
from replay.logprobs.truncation import Truncation

if TYPE_CHECKING:
    from replay.rollouts import Support

# Planning reads host arrays, which a compiled caller would specialise on. `torch.compiler.disable` does the same but
# imports the compiler, which takes seconds.
_never_compiled = torch._disable_dynamo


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
    shaping = _shaping(tokens, temperature, logit_transform, adjustments, compute_dtype(logits), logits.device)
    restricted = full = None
    with without_autocast(logits.device):
        if _needs_restricted_path(plan):
            picks = plan.restricted
            index = unravel(picks.rows[picks.owners], tokens.shape)
            restricted = _softmax_of_members(logits[(*index, picks.ids)].to(compute_dtype(logits)), plan, shaping)
        if len(plan.full_rows):
            full = FullSoftmax(GivenLogits, plan.full, shaping, _on_full_rows(truncation, plan))(logits)
        return _assemble(plan, shaping, restricted, full, tokens.shape, entropy_grad)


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
    shaping = _shaping(tokens, temperature, logit_transform, adjustments, compute_dtype(hidden, weight), hidden.device)
    hidden = hidden.flatten(0, -2)
    restricted = full = None
    with without_autocast(hidden.device):
        if _needs_restricted_path(plan):
            logits = member_logits(hidden, weight, plan.restricted, plan.restricted_id_counts())
            if bias is not None:
                logits = logits + bias.to(logits.dtype)[plan.restricted.ids]
            restricted = _softmax_of_members(logits, plan, shaping)
        if len(plan.full_rows):
            full = FullSoftmax(LinearHead, plan.full, shaping, _on_full_rows(truncation, plan))(hidden, weight, bias)
        return _assemble(plan, shaping, restricted, full, tokens.shape, entropy_grad)


def _shaping(
    tokens: Tensor,
    temperature: float | Tensor,
    transform: Callable[[Tensor], Tensor] | None,
    adjustments: LogitAdjustments | None,
    dtype: torch.dtype,
    device: torch.device,
) -> Shaping:
    scale = arguments.inverse_temperatures(temperature, tokens.shape, dtype, device)
    return Shaping(transform, None if adjustments is None else adjustments.to(device), scale)


def _needs_restricted_path(plan: Plan) -> bool:
    """With no work on either path, this one runs on zero rows, which ties the result to the inputs' graph."""
    return len(plan.restricted_rows) > 0 or len(plan.full_rows) == 0


def _softmax_of_members(logits: Tensor, plan: Plan, shaping: Shaping) -> tuple[Tensor, Tensor]:
    picks = plan.restricted
    return support_softmax(shaping.of_picks(logits, picks), shaping.inverse_temperature[picks.rows], picks)


def _on_full_rows(truncation: Truncation | None, plan: Plan) -> Truncation | None:
    return None if truncation is None else truncation[plan.full_rows]


def _assemble(
    plan: Plan,
    shaping: Shaping,
    restricted: tuple[Tensor, Tensor] | None,
    full: FullScores | None,
    shape: torch.Size,
    entropy_grad: bool,
) -> Logprobs:
    """Rows that took neither path have a support of one, and keep their zeros."""
    entropy = torch.zeros_like(shaping.inverse_temperature)
    table = entropy.new_zeros(plan.num_members + len(entropy))
    rescued = torch.zeros_like(table, dtype=torch.bool)
    sizes = to_device(plan.counts, entropy.device).clone()
    if restricted is not None:
        table = table.index_copy(0, plan.restricted.slots, restricted[0])
        entropy = entropy.index_copy(0, plan.restricted.rows, restricted[1])
    if full is not None:
        table = table.index_copy(0, plan.full.slots, full.logprobs)
        entropy = entropy.index_copy(0, plan.full.rows, full.entropy)
        sizes.index_copy_(0, plan.full.rows, full.sizes)
        rescued.index_copy_(0, plan.full.slots, full.rescued)
    return Logprobs(
        logprobs=table.index_select(0, plan.sampled_slots).view(shape),
        entropy=(entropy if entropy_grad else entropy.detach()).view(shape),
        members=plan.members(table),
        support_sizes=sizes.view(shape),
        sampled_added=rescued[plan.sampled_slots].view(shape),
    )
