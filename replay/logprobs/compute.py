"""The two entry points, and the checks of their arguments."""

import math
from collections.abc import Callable, Sized
from functools import wraps
from typing import TYPE_CHECKING, ParamSpec

import numpy as np
import torch
from einops import repeat
from torch import Tensor

from replay.errors import ReplayError
from replay.logprobs.plan import SupportPlan
from replay.logprobs.scorer import Logprobs, Scorer
from replay.logprobs.self_check import kernels_usable
from replay.logprobs.shaping import LogitAdjustments, Shaping, Truncation
from replay.models.internals import never_compiled
from replay.precision import compute_dtype
from replay.transfer import to_device

if TYPE_CHECKING:
    from replay.rollouts import Support

Arguments = ParamSpec("Arguments")


def _outside_compiler(function: Callable[Arguments, Logprobs]) -> Callable[Arguments, Logprobs]:
    """Make a call a graph break. Planning reads host arrays, on which a compiler would specialise for every batch."""
    hidden_from_compiler = never_compiled(function)

    # The wrapped function imports the compiler when it is first called, which takes seconds.
    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Logprobs:
        return (hidden_from_compiler if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


@_outside_compiler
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
        support: One row per token, in row-major order. Empty rows and top logprobs take the full vocabulary.
        temperature: A number, or a tensor of one per token or per sequence.
        logit_transform: The model's element-wise, parameter-free step after its head, such as a softcap.
        entropy_grad: Give `.entropy` a gradient.
        restrict: `False` takes the softmax over the full vocabulary, and still reports the members.
        replayed: One host bool per token, overriding `support.replayed`, to mix supports and top logprobs.
        adjustments: Penalties and logit bias, applied after the transform and before temperature.
        truncation: Top-k, top-p and min-p to rebuild on the rows that no support restricts.

    Raises:
        ReplayError: Shapes disagree, an id is outside the vocabulary, or a token is outside its replayed support.
    """
    _check_rows("logits", "V", logits, tokens)
    _check_row_counts(tokens, support=support, adjustments=adjustments, truncation=truncation)
    restricts = _restricts(tokens, support, restrict, replayed)
    plan = SupportPlan(tokens.reshape(-1), support, restricts, logits.shape[-1], logits.device)
    scale = _inverse_temperatures(temperature, tokens.shape, compute_dtype(logits), logits.device)
    shaping = Shaping(logit_transform, None if adjustments is None else adjustments.to(logits.device), scale)
    use_kernels = kernels_usable(logits.device, logits.dtype, logits.dtype)
    return Scorer(tokens.shape, plan, shaping, truncation, entropy_grad, use_kernels).from_logits(logits)


@_outside_compiler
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
    loss_hint: Callable[[Tensor], Tensor] | None = None,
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
        loss_hint: The scalar loss that you will call backward on, as a function of the result's `.logprobs`. It saves
            full-vocabulary rows a matrix product if each token's gradient depends on that token's logprob alone. It
            is called up to six times, with 0 for the tokens not in hand. Backward waits for the device once to check
            it, and after a wrong hint warns and computes the right gradient.

    The other arguments and the errors are those of `token_logprobs`.
    """
    _check_head(hidden, weight, bias, tokens)
    _check_row_counts(tokens, support=support, adjustments=adjustments, truncation=truncation)
    restricts = _restricts(tokens, support, restrict, replayed)
    plan = SupportPlan(tokens.reshape(-1), support, restricts, len(weight), hidden.device)
    scale = _inverse_temperatures(temperature, tokens.shape, compute_dtype(hidden, weight), hidden.device)
    shaping = Shaping(logit_transform, None if adjustments is None else adjustments.to(hidden.device), scale)
    use_kernels = kernels_usable(hidden.device, hidden.dtype, weight.dtype, weight.shape[1])
    scorer = Scorer(tokens.shape, plan, shaping, truncation, entropy_grad, use_kernels)
    return scorer.from_head(hidden.flatten(0, -2), weight, bias, loss_hint)


def _check_rows(name: str, axis: str, values: Tensor, tokens: Tensor) -> None:
    if values.ndim < 2 or values.shape[:-1] != tokens.shape:
        raise ReplayError(
            f"`{name}` has shape {list(values.shape)} and `tokens` {list(tokens.shape)}. Expected [N, {axis}] and [N], "
            f"or [B, C, {axis}] and [B, C], already shifted so that each row predicts its token."
        )
    if tokens.is_floating_point() or tokens.dtype == torch.bool:
        raise ReplayError(f"`tokens` must hold integer ids; got {tokens.dtype}.")
    if not values.is_floating_point():
        raise ReplayError(f"`{name}` must be floating-point; got {values.dtype}.")


def _check_head(hidden: Tensor, weight: Tensor, bias: Tensor | None, tokens: Tensor) -> None:
    _check_rows("hidden", "D", hidden, tokens)
    if weight.ndim != 2 or weight.shape[1] != hidden.shape[-1] or not weight.is_floating_point():
        raise ReplayError(
            f"`weight` must be a floating-point [V, {hidden.shape[-1]}], like a Linear's, to match `hidden`; "
            f"got {weight.dtype} {list(weight.shape)}."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ReplayError(f"`bias` must be [{len(weight)}], one per row of `weight`; got {list(bias.shape)}.")
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.device != hidden.device:
            raise ReplayError(f"`hidden` is on {hidden.device} but `{name}` is on {tensor.device}. Move one of them.")


def _check_row_counts(tokens: Tensor, **per_row: Sized | None) -> None:
    for name, value in per_row.items():
        if value is not None and len(value) != tokens.numel():
            raise ReplayError(
                f"`{name}` has {len(value)} rows for {tokens.numel()} tokens of shape {list(tokens.shape)}. "
                "It needs one row per token, padding included."
            )


def _restricts(tokens: Tensor, support: "Support | None", restrict: bool, replayed: Tensor | None) -> np.ndarray:
    """Which rows' recorded members are a support, as opposed to top logprobs."""
    if support is None or not restrict or replayed is None:
        return np.full(tokens.numel(), support is not None and restrict and support.replayed)
    flags = torch.as_tensor(replayed).reshape(-1)
    _check_row_counts(tokens, replayed=flags)
    return flags.cpu().bool().numpy()


def _inverse_temperatures(
    temperature: float | Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """`[N]`. A tensor that is already on a GPU is not checked, as that would make the host wait."""
    if not isinstance(temperature, Tensor):
        _check_temperature(temperature)
        return torch.full((shape.numel(),), 1 / temperature, dtype=dtype, device=device)
    if temperature.device.type == "cpu" and temperature.numel():
        given = temperature.detach().double().numpy()
        _check_temperature(float(given.min()))
        _check_temperature(float(given.max()))
    values = to_device(temperature.detach(), device).to(dtype).reciprocal()
    if values.shape in (shape, (shape.numel(),)):
        return values.reshape(-1)
    if values.numel() == 1 or values.shape in (shape[:-1], (*shape[:-1], 1)):
        return repeat(values.flatten().expand(shape[:-1].numel()), "sequence -> (sequence token)", token=shape[-1])
    raise ReplayError(
        f"`temperature` has shape {list(values.shape)} for tokens of shape {list(shape)}. "
        "Give one number, one per sequence or one per token."
    )


def _check_temperature(temperature: float) -> None:
    if not 0 < temperature < math.inf:
        raise ReplayError(
            f"`temperature` must be positive and finite; got {temperature}. A greedy token had probability 1: "
            "give it a support of one. Give padding a temperature of 1."
        )
