"""Checks on the live model, made once, that decide which fast paths are safe for it.

Under FSDP every forward pass here is a collective. So which passes run depends on the model alone, never on the
batch or on a measured number.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from torch import Tensor, nn

from replay.models.internals import is_sharded_by_fsdp
from replay.models.overrides import own_forward, replaced_forward
from replay.models.wrappers import forward_arguments, input_device, language_model, text_config, unwrap
from replay.routing import UnsupportedRouter, find_routers, force_routes, record_routes
from replay.routing.families import registrations
from replay.scoring.head import as_linear, why_not_linear
from replay.scoring.layouts import Layout, bounded_pack_inputs, masked_pack_inputs
from replay.scoring.prefix_tree import pack_apart, pack_shared
from replay.scoring.transform import LogitTransform, TransformTracer
from replay.scoring.tree_attention import TreeMask

# The first two share a prompt. Ids are low, far from those that stand for images.
_SEQUENCES = ([5, 9, 4, 12, 7, 3, 11, 6, 8], [5, 9, 4, 12, 7, 10, 13, 3, 9, 4, 6], [14, 8, 3, 10, 5, 12, 7])
_FIRST_WITH_OTHER_ENDING = [5, 9, 4, 12, 7, 15, 4, 13, 10]
_SHORT_WINDOW = 3
_CHECKED_HEAD_ROWS = 256


@dataclass(frozen=True)
class HeadFacts:
    """`obstacle` says why logits must come from the model's own head, or is None."""

    vocabulary: int
    transform: LogitTransform | None
    obstacle: str | None


@dataclass(frozen=True)
class PackingFacts:
    """`obstacle` says why the model's batches must be padded, or is None.

    Attributes:
        takes_mask: attention follows a mask, so prefixes can be shared. Otherwise it takes sequence boundaries.
        needs_dense_mask: the mask has to be written out, so a pack costs the square of its length.
    """

    obstacle: str | None
    takes_mask: bool = False
    needs_dense_mask: bool = False


class ModelFacts:
    def __init__(self, model: nn.Module, settings: object) -> None:
        self._model, self.settings = ref(model), settings

    @cached_property
    def head(self) -> HeadFacts:
        with _undisturbed(self._model()) as model:
            return _probe_head(model)

    @cached_property
    def routing_refusal(self) -> str | None:
        """Why routes cannot even be recorded, or None. Such a model can still be scored without them."""
        with _undisturbed(self._model()) as model:
            try:
                if find_routers(model):
                    with record_routes(model):
                        _run_on_two_tokens(model)
            except UnsupportedRouter as refusal:
                return str(refusal)
        return None

    @cached_property
    def packing(self) -> PackingFacts:
        refusal = self.routing_refusal
        with _undisturbed(self._model()) as model:
            if obstacle := _obstacle_too_far_to_probe(model):
                return PackingFacts(obstacle)
            return _probe_packing(model, has_routes=refusal is None and bool(find_routers(model)))


_facts: "WeakKeyDictionary[nn.Module, ModelFacts]" = WeakKeyDictionary()


def facts_about(model: nn.Module) -> ModelFacts:
    """Probes again if the head, the attention kernel, a number in the config or a registered router has changed."""
    model = unwrap(model, keep_peft=True)
    stock = language_model(model)
    config, head = stock.config.get_text_config(), stock.get_output_embeddings()
    numbers = [item for holder in (config, stock) for item in vars(holder).items() if type(item[1]) in (int, float)]
    settings = (id(head), why_not_linear(head), config._attn_implementation, numbers, registrations())
    if model not in _facts or _facts[model].settings != settings:
        _facts[model] = ModelFacts(model, settings)
    return _facts[model]


@contextmanager
def _undisturbed(model: Any) -> Iterator[nn.Module]:
    """No dropout, no gradient and no compilation, and the caller's random state is as it was."""
    modes = [(module, module.training) for module in model.modules()]
    device = input_device(model)
    random_state = torch.random.fork_rng([device] if device.type == "cuda" else [])
    # `eval()` would also make transformers swap in its inference kernels, which have no backward pass.
    for module, _ in modes:
        module.training = False
    try:
        with torch.no_grad(), random_state, torch.compiler.set_stance("force_eager"):
            yield model
    finally:
        for module, training in modes:
            module.training = training
            # FSDP keeps the root gathered until a backward pass. An optimiser built meanwhile would never update it.
            if is_sharded_by_fsdp(module):
                module.reshard()


def _probe_head(model: nn.Module) -> HeadFacts:
    """Is the head the matrix product it seems to be, and does the traced transform give the model's logits?"""
    head = language_model(model).get_output_embeddings()
    obstacle = why_not_linear(head)
    forward, tracer = own_forward(head), TransformTracer()
    seen: dict[str, Any] = {}

    def compare_and_spread(hidden: Tensor) -> Tensor:
        logits = forward(hidden)
        if obstacle is None:
            linear = as_linear(head, hidden.flatten(0, 1)).cut_to(min(_CHECKED_HEAD_ROWS, logits.shape[-1]))
            product = linear.logits()
            seen["is_linear"] = _agree(product, logits.flatten(0, 1)[:, : product.shape[1]], product, logits, hidden)
        # Real logits may be too small for a softcap to show, so the rest of the model gets a wide range instead.
        seen["spread"] = torch.linspace(-64, 64, logits.shape[-1]).to(logits).expand_as(logits)
        tracer.followed = seen["spread"].clone()
        return tracer.followed

    with replaced_forward(head, compare_and_spread), tracer:
        logits = _run_on_two_tokens(model).logits

    vocabulary, transform = logits.shape[-1], tracer.transform
    if obstacle is None and not seen.get("is_linear"):
        obstacle = f"its head, a {type(head).__name__}, does not act as the matrix product of its weights"
    if obstacle is None:
        spread = seen["spread"][..., :vocabulary]
        expected = spread.float() if transform is None else transform(spread.float())
        rounded = spread if tracer.followed is None else tracer.followed
        is_traced = not tracer.met_another_tensor and expected.shape == logits.shape
        if not is_traced or not _agree(expected, logits.to(expected.device), spread, rounded):
            obstacle = "what it does to the logits after the head is not a known element-wise function"
    return HeadFacts(vocabulary, transform, obstacle)


def _agree(expected: Tensor, actual: Tensor, *inputs: Tensor) -> bool:
    """Whether the largest difference is within the rounding of the coarsest dtype involved."""
    is_half = any(tensor.dtype.itemsize < 4 for tensor in inputs) or torch.is_autocast_enabled(actual.device.type)
    # The wider fp32 bound on a GPU leaves room for TF32.
    tolerance = 2e-2 if is_half else 1e-4 if actual.device.type == "cpu" else 5e-3
    return bool((expected - actual).abs().max() <= tolerance * expected.abs().max())


def _obstacle_too_far_to_probe(model: nn.Module) -> str | None:
    """What a short probe would miss, because it starts to matter thousands of tokens in, or would crash on."""
    stock = language_model(model)
    config = stock.config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    classes = {type(module) for module in stock.modules()}
    if other_layers:
        return f"it has {' and '.join(sorted(other_layers))} layers, which an attention mask does not govern"
    if getattr(stock, "_is_stateful", False):
        return "its layers carry state from token to token"
    if any("Indexer" in cls.__name__ for cls in classes) or getattr(config, "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the row once sequences are long"
    if not any(hasattr(sys.modules.get(cls.__module__), "ALL_ATTENTION_FUNCTIONS") for cls in classes):
        return "its attention does not go through the attention interface of transformers"
    if (getattr(config, "max_position_embeddings", None) or sys.maxsize) < max(map(len, _SEQUENCES)):
        return "its context is too short for the check that packed sequences stay apart"
    return None


def _probe_packing(model: nn.Module, has_routes: bool) -> PackingFacts:
    """Does a pack give the padded layout's hidden states, and does changing one sequence leave the others alone?"""
    config, device = text_config(model), input_device(model)
    is_eager = config._attn_implementation == "eager"
    takes_mask = is_eager or config._attn_implementation == "sdpa"
    lengths = [len(sequence) for sequence in _SEQUENCES]
    pack = pack_shared([np.array(sequence) for sequence in _SEQUENCES]) if takes_mask else pack_apart(lengths)
    layout = Layout.packed(pack)

    with _short_window(config):
        padded, routes = _padded_states_and_routes(model, Layout.padded(lengths), has_routes)
        if takes_mask:
            inputs = masked_pack_inputs(pack, config, device, dense=padded.dtype if is_eager else None)
        else:
            inputs = bounded_pack_inputs(pack, device)
        try:
            # With the same experts on both sides, rounding cannot flip a route and pass for a leak.
            packed, repeated, changed = (
                _hidden_states(model, layout, sequences, inputs, routes)
                for sequences in (_SEQUENCES, _SEQUENCES, (_FIRST_WITH_OTHER_ENDING, *_SEQUENCES[1:]))
            )
        except torch.OutOfMemoryError:
            raise
        except (TypeError, ValueError, RuntimeError, IndexError, KeyError, AttributeError) as error:
            return PackingFacts(f"it fails on a packed input ({type(error).__name__}: {error})")

    others = slice(lengths[0], None)
    noise = _distance(repeated[others], packed[others])
    if not _distance(changed[others], packed[others]) <= 4 * noise + 1e-6:
        return PackingFacts("in a pack, one sequence changed the hidden states of another")
    is_half = any(p.dtype.itemsize < 4 for p in model.parameters()) or padded.dtype.itemsize < 4
    if not _distance(packed, padded) <= (5e-2 if is_half or device.type != "cpu" or _autocasts(model) else 1e-4):
        return PackingFacts("packing changed its hidden states")
    masks = inputs.get("attention_mask")
    masks = masks.values() if isinstance(masks, dict) else [masks]
    was_read = any(isinstance(mask, TreeMask) and mask.attention.was_made_dense for mask in masks)
    return PackingFacts(None, takes_mask, needs_dense_mask=is_eager or was_read)


def _autocasts(model: nn.Module) -> bool:
    """Whether the caller, or the wrapper that accelerate puts around `forward`, has autocast on."""
    return torch.is_autocast_enabled("cpu") or any("_original_forward" in vars(module) for module in model.modules())


@contextmanager
def _short_window(config: Any) -> Iterator[None]:
    """A real sliding window is longer than the probe, and would go untested."""
    window = getattr(config, "sliding_window", None)
    if not window:
        yield
        return
    config.sliding_window = _SHORT_WINDOW
    try:
        yield
    finally:
        config.sliding_window = window


def _padded_states_and_routes(model: nn.Module, layout: Layout, has_routes: bool) -> tuple[Tensor, list[Tensor] | None]:
    with record_routes(model) if has_routes else nullcontext() as run:
        states = _hidden_states(model, layout, _SEQUENCES, {}, None)
    return states, None if run is None else [run.routes.cpu().flatten(0, 1)[slots] for slots in layout.slots]


def _hidden_states(
    model: nn.Module, layout: Layout, sequences: Any, inputs: dict[str, Any], routes: list[Tensor] | None
) -> Tensor:
    """The head's input for every token of `sequences`."""
    seen = []

    def keep(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return hidden.new_zeros(1, 1, 1)

    routing = nullcontext() if routes is None else force_routes(model, layout.arrange(routes, -1))
    with routing, replaced_forward(language_model(model).get_output_embeddings(), keep):
        _run(model, layout.arrange([torch.tensor(sequence) for sequence in sequences], 0), inputs)
    return seen[0].flatten(0, 1)[torch.cat(layout.slots)]


def _run_on_two_tokens(model: nn.Module) -> Any:
    return _run(model, torch.tensor([_SEQUENCES[0][:2]]), {})


def _run(model: nn.Module, ids: Tensor, inputs: dict[str, Any]) -> Any:
    ids = ids % text_config(model).vocab_size  # toy models have fewer tokens than the probe uses
    return model(**forward_arguments(model, ids.to(input_device(model))), **inputs)


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
