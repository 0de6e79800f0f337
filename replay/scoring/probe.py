"""Checks on the live model, made once, that decide which fast paths are safe for it.

Under FSDP every forward pass here is a collective. So which passes run depends on the model alone, never on the
batch or on a measured number.
"""

import inspect
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache, cached_property
from threading import RLock
from typing import Any
from weakref import WeakKeyDictionary, ref

import numpy as np
import torch
from torch import Tensor, nn

from replay.models.internals import attention_kind, is_autocast_by_accelerate, is_sharded_by_fsdp, is_stateful
from replay.models.overrides import own_forward, replaced_forward
from replay.models.wrappers import forward_arguments, input_device, language_model, own_class, text_config, unwrap
from replay.routing import UnsupportedRouter, find_routers, force_routes, record_routes
from replay.routing.families import registrations
from replay.scoring.attention import TreeMask, pack_inputs, takes_mask
from replay.scoring.head import LogitTransform, TransformTracer, as_linear, why_not_linear
from replay.scoring.layouts import Layout, pack_apart, pack_shared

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
        shares: a pack may hold a common prefix once.
        reads_mask: the mask has to be written out, so a pack costs the square of its length.
    """

    obstacle: str | None
    shares: bool = False
    reads_mask: bool = False


class ModelFacts:
    """The results of the probes, each made when it is first read. Hold the model's lock to read them."""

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
            has_routes, may_share = refusal is None and bool(find_routers(model)), not _delta_layers(model)
            facts = _probe_packing(model, has_routes, shares=may_share and takes_mask(model))
            if may_share and "flash" in attention_kind(text_config(model)):
                shared = _probe_packing(model, has_routes, shares=True)
                return facts if facts.obstacle or shared.obstacle else shared
            return facts


_facts: "WeakKeyDictionary[nn.Module, ModelFacts]" = WeakKeyDictionary()
_locks: "WeakKeyDictionary[nn.Module, RLock]" = WeakKeyDictionary()


def lock_of(model: nn.Module) -> RLock:
    """The lock that makes threads take turns. Probing and scoring stand in for parts of the model while they run."""
    return _locks.setdefault(language_model(model), RLock())


def facts_about(model: nn.Module) -> ModelFacts:
    """The model's facts, new if its head, its kernels, a number that it reads or a registered router has changed."""
    model = unwrap(model, keep_peft=True)
    stock, config = language_model(model), text_config(model)
    head, read = stock.get_output_embeddings(), _names_read_by(own_class(stock))
    values = [item for item in vars(stock).items() if item[0] in read]
    values += [item for item in vars(config).items() if item[0] in read or hasattr(type(config), item[0])]
    numbers = [item for item in values if type(item[1]) in (int, float)]
    kernels = (attention_kind(config), input_device(model).type == "cuda")
    settings = (id(head), why_not_linear(head), kernels, numbers, registrations())
    if model not in _facts or _facts[model].settings != settings:
        _facts[model] = ModelFacts(model, settings)
    return _facts[model]


@cache
def _names_read_by(cls: type) -> set[object]:
    """The attributes that a model's own methods mention, unlike a step count that a trainer keeps on it."""
    methods = [each for owner in cls.__mro__ if "forward" in vars(owner) for each in vars(owner).values()]
    codes = [inspect.unwrap(each).__code__ for each in methods if inspect.isfunction(each)]
    return {"sliding_window", *(name for code in codes for name in (*code.co_names, *code.co_consts))}


@contextmanager
def _undisturbed(model: Any) -> Iterator[nn.Module]:
    """Run the model without dropout, gradient or compilation, and leave the caller's random state as it was."""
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
    """Check that the head is the matrix product it seems to be, and that the traced transform gives the logits."""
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
    """A reason to pad that a short probe would crash on, or miss because it matters only thousands of tokens in."""
    stock = language_model(model)
    config = stock.config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    classes = {type(module) for module in stock.modules()}
    delta_layers = _delta_layers(model)
    if other_layers - ({"linear_attention"} if delta_layers else set()):
        return f"it has {' and '.join(sorted(other_layers))} layers, which an attention mask does not govern"
    if is_stateful(stock) and not delta_layers:
        return "its layers carry state from token to token"
    if any("Indexer" in cls.__name__ for cls in classes) or getattr(config, "attn_temperature_tuning", False):
        return "its attention depends on a token's place in the row once sequences are long"
    if not any(hasattr(sys.modules.get(cls.__module__), "ALL_ATTENTION_FUNCTIONS") for cls in classes):
        return "its attention does not go through the attention interface of transformers"
    if (getattr(config, "max_position_embeddings", None) or sys.maxsize) < max(map(len, _SEQUENCES)):
        return "its context is too short for the check that packed sequences stay apart"
    if delta_layers and not _kernels_restart(delta_layers[0], input_device(model)):
        return "its linear attention keeps sequences apart only on a GPU with flash-linear-attention and causal-conv1d"
    return None


def _delta_layers(model: nn.Module) -> list[nn.Module]:
    """Linear attention layers of the kind in Qwen3-Next and Qwen3.5."""
    return [module for module in model.modules() if own_class(module).__name__.endswith("GatedDeltaNet")]


def _kernels_restart(layer: Any, device: torch.device) -> bool:
    """Whether the convolution and the delta rule give zeros for a sequence of zeros that follows one of ones.

    Without their kernels, transformers 5.27 raises and 5.17 ignores the boundaries. The model's own gates may forget
    too fast for the probe to see that leak, so here nothing decays.
    """
    functions: Any = sys.modules[own_class(layer).__module__]
    numbers = torch.arange(16, dtype=torch.int32, device=device)[None] // 8
    bounds, first = numbers.new_tensor([0, 8, 16]), (numbers == 0).bfloat16()[..., None]
    try:
        keys = first.new_ones(1, 16, layer.num_v_heads, layer.head_k_dim)
        values, gates = first[..., None].repeat(1, 1, layer.num_v_heads, layer.head_v_dim), keys[..., 0] / 2
        options = {"g": 0 * gates.float(), "beta": gates, "use_qk_l2norm_in_kernel": True, "cu_seqlens": bounds}
        recalled, _ = functions.torch_chunk_gated_delta_rule(keys, keys, values, **options)
        mixed = functions.causal_conv1d_fn(first.repeat(1, 1, 8).mT, first.new_ones(8, 4), seq_idx=numbers)
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return False
    return not (recalled[:, 8:].any() or mixed[..., 8:].any())


def _probe_packing(model: nn.Module, has_routes: bool, shares: bool) -> PackingFacts:
    """Check that a pack gives the padded layout's hidden states, and that changing one sequence moves no other."""
    config, device = text_config(model), input_device(model)
    is_eager, lengths = attention_kind(config) == "eager", [len(sequence) for sequence in _SEQUENCES]
    pack = pack_shared([np.array(sequence) for sequence in _SEQUENCES]) if shares else pack_apart(lengths)
    layout = Layout.packed(pack)

    with _short_window(config):
        padded, routes = _padded_states_and_routes(model, Layout.padded(lengths), has_routes)
        inputs = pack_inputs(model, pack, dense=is_eager)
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
    is_half |= torch.is_autocast_enabled("cpu") or any(map(is_autocast_by_accelerate, model.modules()))
    if not _distance(packed, padded) <= (5e-2 if is_half or device.type != "cpu" else 1e-4):
        return PackingFacts("packing changed its hidden states")
    masks = inputs.get("attention_mask")
    masks = masks.values() if isinstance(masks, dict) else [masks]
    was_read = any(isinstance(mask, TreeMask) and mask.attention.was_made_dense for mask in masks)
    return PackingFacts(None, shares, reads_mask=is_eager or was_read)


@contextmanager
def _short_window(config: Any) -> Iterator[None]:
    """Shorten the sliding window. A real one is longer than the probe, and would go untested."""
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
