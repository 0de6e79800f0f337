"""Checks on the live model, made once, that decide which fast paths are safe for it.

Under FSDP every forward pass here is a collective. So which passes run depends on the model alone, never on the
batch or on a measured number.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from threading import RLock
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn

from replay.distributed import gather_json
from replay.models.internals import attention_kind, is_autocast_by_accelerate, is_sharded_by_fsdp, is_stateful
from replay.models.overrides import own_forward, replaced_forward
from replay.models.wrappers import forward_arguments, input_device, language_model, own_class, text_config, unwrap
from replay.routing import UnsupportedRouter, find_routers, force_routes, record_routes
from replay.routing.families import registrations
from replay.scoring.attention import TreeMask, pack_inputs, takes_mask
from replay.scoring.head import TransformTracer, as_linear, why_not_linear
from replay.scoring.layouts import Layout, pack_apart, pack_shared
from replay.scoring.split import SplitLayout

# The first two share a prompt. Ids are low, far from those that stand for images.
_SEQUENCES = ([5, 9, 4, 12, 7, 3, 11, 6, 8], [5, 9, 4, 12, 7, 10, 13, 3, 9, 4, 6], [14, 8, 3, 10, 5, 12, 7])
_FIRST_WITH_OTHER_ENDING = [5, 9, 4, 12, 7, 15, 4, 13, 10]
_SHORT_WINDOW = 3
_CHECKED_HEAD_ROWS = 256
_FAILURES = (TypeError, ValueError, RuntimeError, IndexError, KeyError, AttributeError)

Facts = TypeVar("Facts")
_locks: "WeakKeyDictionary[nn.Module, RLock]" = WeakKeyDictionary()


class HeadFacts(NamedTuple):
    vocabulary: int
    transform: Callable[[Tensor], Tensor] | None
    obstacle: str | None  # why logits must come from the model's own head


class PackingFacts(NamedTuple):
    obstacle: str | None  # why the model's batches must be padded
    shares: bool = False  # a pack may hold a common prefix once
    reads_mask: bool = False  # the mask has to be written out, so a pack costs the square of its length


def lock_of(model: nn.Module) -> RLock:
    """The lock that makes threads take turns. Probing and scoring stand in for parts of the model while they run."""
    return _locks.setdefault(language_model(model), RLock())


def _once_per_model(probe: Callable[..., Facts]) -> Callable[..., Facts]:
    """Keep a probe's result until the model's settings change. It must not depend on the probe's other arguments."""
    known: WeakKeyDictionary[nn.Module, tuple[object, Facts]] = WeakKeyDictionary()

    def facts(model: nn.Module, *arguments: Any) -> Facts:
        model = unwrap(model, keep_peft=True)
        with lock_of(model):
            settings = _settings(model)
            if model not in known or known[model][0] != settings:
                with undisturbed(model):
                    known[model] = settings, probe(model, *arguments)
            return known[model][1]

    return facts


def _settings(model: nn.Module) -> object:
    """What a probe depends on: the model's head, its kernels, the numbers that it reads and the registered routers."""
    stock, config = language_model(model), text_config(model)
    head, read = stock.get_output_embeddings(), _names_read_by(own_class(stock))
    values = [item for item in vars(stock).items() if item[0] in read]
    values += [item for item in vars(config).items() if item[0] in read or hasattr(type(config), item[0])]
    numbers = [item for item in values if type(item[1]) in (int, float)]
    kernels = (attention_kind(config), input_device(model).type == "cuda")
    return id(head), why_not_linear(head), kernels, numbers, registrations()


@cache
def _names_read_by(cls: type) -> set[object]:
    """The attributes that a model's own methods mention, unlike a step count that a trainer keeps on it."""
    methods = [each for owner in cls.__mro__ if "forward" in vars(owner) for each in vars(owner).values()]
    codes = [inspect.unwrap(each).__code__ for each in methods if inspect.isfunction(each)]
    return {"sliding_window", *(name for code in codes for name in (*code.co_names, *code.co_consts))}


@contextmanager
def undisturbed(model: Any) -> Iterator[None]:
    """Run the model without dropout, gradient or compilation, and leave the caller's random state as it was."""
    modes = [(module, module.training) for module in model.modules()]
    device = input_device(model)
    random_state = torch.random.fork_rng([device] if device.type == "cuda" else [])
    # `eval()` would also make transformers swap in its inference kernels, which have no backward pass.
    for module, _ in modes:
        module.training = False
    try:
        with torch.no_grad(), random_state, torch.compiler.set_stance("force_eager"):
            yield
    finally:
        for module, training in modes:
            module.training = training
            # FSDP keeps the root gathered until a backward pass. An optimiser built meanwhile would never update it.
            if is_sharded_by_fsdp(module):
                module.reshard()


@_once_per_model
def routing_refusal(model: nn.Module) -> str | None:
    """Why routes cannot even be recorded, or None. Such a model can still be scored without them."""
    try:
        if find_routers(model):
            with record_routes(model):
                _run(model)
    except UnsupportedRouter as refusal:
        return str(refusal)
    return None


@_once_per_model
def head_facts(model: nn.Module) -> HeadFacts:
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
        logits = _run(model).logits

    vocabulary = logits.shape[-1]
    if obstacle is None and not seen.get("is_linear"):
        obstacle = f"its head, a {type(head).__name__}, does not act as the matrix product of its weights"
    if obstacle is None:
        spread = seen["spread"][..., :vocabulary]
        expected = tracer.transform(spread.float())
        is_traced = not tracer.met_another_tensor and expected.shape == logits.shape
        if not is_traced or not _agree(expected, logits.to(expected.device), spread, tracer.followed):
            obstacle = "what it does to the logits after the head is not a known element-wise function"
    return HeadFacts(vocabulary, tracer.transform if tracer.steps else None, obstacle)


def _agree(expected: Tensor, actual: Tensor, *inputs: Tensor) -> bool:
    """Whether the largest difference is within the rounding of the coarsest dtype involved."""
    is_half = any(tensor.dtype.itemsize < 4 for tensor in inputs) or torch.is_autocast_enabled(actual.device.type)
    # The wider fp32 bound on a GPU leaves room for TF32.
    tolerance = 2e-2 if is_half else 1e-4 if actual.device.type == "cpu" else 5e-3
    return bool((expected - actual).abs().max() <= tolerance * expected.abs().max())


@_once_per_model
def packing_facts(model: nn.Module) -> PackingFacts:
    # Linear attention layers of the kind in Qwen3-Next and Qwen3.5.
    delta_layers = [module for module in model.modules() if own_class(module).__name__.endswith("GatedDeltaNet")]
    if obstacle := _obstacle_too_far_to_probe(model, delta_layers):
        return PackingFacts(obstacle)
    has_routes = routing_refusal(model) is None and bool(find_routers(model))
    facts = _probe_packing(model, has_routes, shares=not delta_layers and takes_mask(model))
    if not delta_layers and "flash" in attention_kind(text_config(model)):
        shared = _probe_packing(model, has_routes, shares=True)
        return facts if facts.obstacle or shared.obstacle else shared
    return facts


def _obstacle_too_far_to_probe(model: nn.Module, delta_layers: list[nn.Module]) -> str | None:
    """A reason to pad that a short probe would crash on, or miss because it matters only thousands of tokens in."""
    stock, config = language_model(model), text_config(model)
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    classes = {type(module) for module in stock.modules()}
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
    config = text_config(model)
    is_eager, lengths = attention_kind(config) == "eager", [len(sequence) for sequence in _SEQUENCES]
    pack = pack_shared([np.array(sequence) for sequence in _SEQUENCES]) if shares else pack_apart(lengths)
    rows, layout = Layout.padded(lengths), Layout.packed(pack)

    with ExitStack() as stack:
        if window := getattr(config, "sliding_window", None):  # a real one is longer than the probe
            stack.callback(setattr, config, "sliding_window", window)
            config.sliding_window = _SHORT_WINDOW
        with record_routes(model) if has_routes else nullcontext() as run:
            padded = _hidden_states(model, rows, _SEQUENCES, None)
        routes = None if run is None else [run.routes.cpu().flatten(0, 1)[slots] for slots in rows.slots]
        inputs = pack_inputs(model, pack, dense=is_eager)
        try:
            # With the same experts on both sides, rounding cannot flip a route and pass for a leak.
            packed, repeated, changed = (
                _hidden_states(model, layout, sequences, routes, **inputs)
                for sequences in (_SEQUENCES, _SEQUENCES, (_FIRST_WITH_OTHER_ENDING, *_SEQUENCES[1:]))
            )
        except torch.OutOfMemoryError:
            raise
        except _FAILURES as error:
            return PackingFacts(f"it fails on a packed input ({type(error).__name__}: {error})")

    others = slice(lengths[0], None)
    noise = _distance(repeated[others], packed[others])
    if not _distance(changed[others], packed[others]) <= 4 * noise + 1e-6:
        return PackingFacts("in a pack, one sequence changed the hidden states of another")
    if not _are_alike(model, packed, padded):
        return PackingFacts("packing changed its hidden states")
    masks = inputs.get("attention_mask")
    masks = masks.values() if isinstance(masks, dict) else [masks]
    was_read = any(isinstance(mask, TreeMask) and mask.attention.was_made_dense for mask in masks)
    return PackingFacts(None, shares, reads_mask=is_eager or was_read)


@_once_per_model
def split_obstacle(model: nn.Module, group: "dist.ProcessGroup") -> str | None:
    """Why ranks cannot divide this model's packs, which they can if tokens meet nowhere but in attention."""
    pack = pack_apart([len(sequence) for sequence in _SEQUENCES])
    layout, split = Layout.packed(pack), SplitLayout.of(pack, group)
    with record_routes(model) if routing_refusal(model) is None and find_routers(model) else nullcontext() as run:
        whole = _hidden_states(model, layout, _SEQUENCES, None, **pack_inputs(model, pack, dense=False))
    routes = None if run is None else [run.routes.cpu()[0, slots] for slots in layout.slots]
    try:
        divided = _hidden_states(model, split, _SEQUENCES, routes, **pack_inputs(model, pack, False, split))
    except torch.OutOfMemoryError:
        raise
    except _FAILURES as error:
        return f"it fails on a part of a pack ({type(error).__name__}: {error})"
    if not all(gather_json(_are_alike(model, divided, whole), group)):
        return "dividing a pack changed its hidden states, so its tokens meet outside attention"
    return None


def _are_alike(model: nn.Module, actual: Tensor, expected: Tensor) -> bool:
    """Whether two runs' hidden states differ by no more than the model's rounding explains."""
    is_half = any(p.dtype.itemsize < 4 for p in model.parameters()) or expected.dtype.itemsize < 4
    is_half |= torch.is_autocast_enabled("cpu") or any(map(is_autocast_by_accelerate, model.modules()))
    return _distance(actual, expected) <= (5e-2 if is_half or input_device(model).type != "cpu" else 1e-4)


def _hidden_states(model: nn.Module, layout: Layout, sequences: Any, routes: Any, **inputs: Any) -> Tensor:
    """The head's input for every token of `sequences`."""
    seen = []

    def keep(hidden: Tensor) -> Tensor:
        seen.append(hidden)
        return hidden.new_zeros(1, 1, 1)

    routing = nullcontext() if routes is None else force_routes(model, layout.arrange(routes, -1))
    with routing, replaced_forward(language_model(model).get_output_embeddings(), keep):
        _run(model, layout.arrange([torch.tensor(sequence) for sequence in sequences], 0), **inputs)
    return layout.joined(seen[0]).flatten(0, 1)[torch.cat(layout.slots)]


def _run(model: nn.Module, ids: Any = (_SEQUENCES[0][:2],), **inputs: Any) -> Any:
    ids = torch.as_tensor(ids) % text_config(model).vocab_size  # toy models have fewer tokens than the probe uses
    return model(**forward_arguments(model, ids.to(input_device(model))), **inputs)


def _distance(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected.double()).norm() / expected.double().norm())
