"""Computing logprobs in place of a stock model's head, so that the model never forms tokens x vocabulary."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from replay.errors import ReplayError
from replay.logprobs import Logprobs, linear_logprobs, token_logprobs
from replay.models.internals import is_sharded_by_fsdp, never_compiled
from replay.models.wrappers import has_adapters, unwrap
from replay.precision import without_autocast

_ELEMENT_WISE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("mul", "rmul", "imul"), torch.mul),
    **dict.fromkeys(("div", "truediv", "itruediv"), torch.div),
    **dict.fromkeys(("add", "radd", "iadd"), torch.add),
    **{name: getattr(torch, name) for name in ("tanh", "sigmoid", "clamp")},
}
_ARITHMETIC = {*_ELEMENT_WISE, "sub", "rsub", "isub"}
# A cast would undo the fp32 arithmetic, and a cut vocabulary shows in the shape of the model's logits.
_LEFT_OUT = {"float", "to", "type", "type_as", "contiguous", "clone", "getitem", "view", "view_as", "reshape"}


class TransformTracer(TorchFunctionMode):
    """Records what a model does to its logits after the head, such as Granite's division or Gemma's softcap.

    The steps are element-wise, with constant operands, so they apply to any selection of logits. Unknown ones are
    skipped, so check the result. No check shows a learned scale that is still 1, hence `met_another_tensor`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.followed: Any = None
        self.met_another_tensor = False
        self.steps: list[Callable[[Tensor], Tensor]] = []

    def transform(self, logits: Tensor) -> Tensor:
        for step in self.steps:
            logits = step(logits)
        return logits

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        tensors = [operand for operand in (*args, *kwargs.values()) if isinstance(operand, Tensor)]
        if not args or not any(tensor is self.followed for tensor in tensors) or not isinstance(result, Tensor):
            return result
        name = getattr(func, "__name__", "").strip("_")
        if name in _ARITHMETIC and len(tensors) > 1:
            self.met_another_tensor = True
        elif name in _LEFT_OUT and args[0] is self.followed:
            self.followed = result
        elif name in _ELEMENT_WISE and args[0] is self.followed:
            self.steps.append(lambda logits: _ELEMENT_WISE[name](logits, *args[1:], **kwargs))
            self.followed = result
        return result


@dataclass(frozen=True)
class LinearHead:
    """The logits of N positions, not yet computed: `transform(hidden @ weight.T + bias)`."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    transform: Callable[[Tensor], Tensor] | None = None

    def cut_to(self, vocabulary: int) -> "LinearHead":
        """Drop the rows past `vocabulary`, with which some families pad the head."""
        if len(self.weight) == vocabulary:
            return self
        bias = None if self.bias is None else self.bias[:vocabulary]
        return replace(self, weight=self.weight[:vocabulary], bias=bias)

    def logprobs(self, tokens: Tensor, **options: Any) -> Logprobs:
        return linear_logprobs(
            self.hidden, self.weight, tokens, bias=self.bias, logit_transform=self.transform, **options
        )

    def logits(self, rows: slice | Tensor = slice(None)) -> Tensor:
        """[rows, V] in fp32."""
        bias = None if self.bias is None else self.bias.float()
        logits = F.linear(self.hidden[rows].float(), self.weight.float(), bias)
        return logits if self.transform is None else self.transform(logits)


@dataclass(frozen=True)
class ComputedHead:
    """The logits of N positions, from a model whose head cannot be reached."""

    values: Tensor

    def logprobs(self, tokens: Tensor, loss_hint: object = None, **options: Any) -> Logprobs:
        return token_logprobs(self.values, tokens, **options)

    def logits(self, rows: slice | Tensor = slice(None)) -> Tensor:
        return self.values[rows].float()


Head = LinearHead | ComputedHead


def why_not_linear(head: nn.Module) -> str | None:
    """Why `as_linear` cannot express this head, or None if it can."""
    base, adapters = _base_and_adapters(head)
    if not isinstance(base, nn.Linear) or not base.weight.is_floating_point():
        return f"its head is a {type(base).__name__}, not a floating-point Linear"
    if base is not head and is_sharded_by_fsdp(base):
        return "FSDP shards its head inside the PEFT wrapper instead of around it"
    if any(name in getattr(layer, "lora_variant", ()) for layer, name in adapters):
        return "its head has a LoRA variant, such as DoRA, that is not a sum of matrix products"
    return None


def as_linear(head: nn.Module, hidden: Tensor) -> LinearHead:
    """The head as one matrix product. Call it during the head's forward pass, when FSDP has its weights gathered."""
    base, adapters = _base_and_adapters(head)
    bias = None if base.bias is None else _whole(base.bias)
    linear = LinearHead(hidden.to(base.weight.device), _whole(base.weight), bias)
    for layer, name in adapters:
        linear = _with_lora(linear, layer, name, hidden)
    return linear


def _whole(parameter: Tensor) -> Tensor:
    """Gather a tensor-parallel weight. Those ranks share a batch, so each can use all of it."""
    return parameter.full_tensor() if hasattr(parameter, "full_tensor") else parameter


def _base_and_adapters(head: Any) -> tuple[Any, list[tuple[Any, str]]]:
    """The module that holds the weights in use, and the LoRA adapters that add to it."""
    head = unwrap(head)
    if has_adapters(head) and hasattr(head, "lora_A"):
        if head.disable_adapters and head.merged:
            head.unmerge()  # as its own forward would
        is_added = not head.disable_adapters and not head.merged
        return head.base_layer, [(head, name) for name in head.active_adapters if name in head.lora_A and is_added]
    return head, []


def _with_lora(linear: LinearHead, layer: Any, name: str, hidden: Tensor) -> LinearHead:
    """Add an adapter: W h + s B A h is one product, of [W, B] with [h, s A h]."""
    down, up, scaling = layer.lora_A[name], layer.lora_B[name], layer.scaling[name]
    features = scaling * down(layer.lora_dropout[name](hidden.to(down.weight.dtype)))
    # B is read by calling it on unit vectors and on zero, so that it is gathered if it is sharded on its own.
    rank = features.shape[-1]
    columns = up(torch.eye(rank + 1, rank, dtype=features.dtype, device=features.device))
    bias = linear.bias
    if up.bias is not None:
        bias = scaling * columns[rank] + (0 if bias is None else bias)
    return LinearHead(
        torch.cat([linear.hidden, features], dim=-1),
        torch.cat([linear.weight, (columns[:rank] - columns[rank]).T], dim=-1),
        bias,
    )


class HeadTap:
    """Stands in for the head's `forward` during one call of the model, and hands the head's input to `compute`.

    `compute` returns those of its results that can carry gradient. In place of logits, the model gets a zero that
    depends on them, and `tie` makes them depend on the model's output in turn. Backward therefore passes through the
    outputs of the model and of the head, where DDP and FSDP listen, before it reaches the head's weights, while values
    and gradients take the direct way and are never rounded to the model's dtype.
    """

    def __init__(self, compute: Callable[[Tensor], list[Tensor]], may_run_later: bool) -> None:
        self._compute, self._may_run_later, self._has_run = compute, may_run_later, False
        self._hidden: Tensor | None = None

    def forward(self, hidden: Tensor) -> Tensor:
        if self._may_run_later and torch.compiler.is_compiling():
            # Ragged work cannot be traced. Leaving it for `finish` keeps the model in one graph.
            self._hidden = hidden
            return hidden.new_zeros(1, 1, 1)
        return self._run(hidden)

    def finish(self) -> None:
        if self._hidden is not None:
            self._run(self._hidden)
        if not self._has_run:
            raise ReplayError(
                "The model's forward pass did not call its head, so no logprobs were computed. Turn off whatever "
                "fuses the head into the loss (Liger's fused linear cross entropy, TRL's fused_lm_head)."
            )

    @never_compiled
    def _run(self, hidden: Tensor) -> Tensor:
        self._has_run = True
        with without_autocast(hidden.device):
            zeros = (_zero_from(result) for result in self._compute(hidden) if result.requires_grad)
            return sum(zeros, hidden.new_zeros(1, 1, 1))


def select_slots(states: Tensor, input_shape: torch.Size, slots: Tensor) -> Tensor:
    """Pick slots from [B, S, D], as [len(slots), D]."""
    if states.shape[:-1] != input_shape:
        raise ReplayError(
            f"The model was given {tuple(input_shape)} tokens and its head got {tuple(states.shape[:-1])} positions, "
            "so they cannot be matched. Use LoRA instead of prompt tuning, and sequence_group for long sequences."
        )
    return states.flatten(0, 1).index_select(0, slots.to(states.device))


def tie(tensor: Tensor, model_output: Tensor) -> Tensor:
    """`tensor`, such that its backward pass also runs through `model_output`."""
    if not (tensor.requires_grad and model_output.requires_grad):
        return tensor
    return tensor + _zero_from(model_output).to(tensor)


def _zero_from(tensor: Tensor) -> Tensor:
    """A zero that depends on `tensor`. Unlike a product with 0, an empty sum is safe from infinities."""
    return tensor.flatten()[:0].sum()
