"""Load a model, its config or its tokenizer from a hub name, a checkpoint folder or an adapter folder."""

import copy
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from replay.errors import ReplayError
from replay.models.internals import also_loaded_in_fp32, children, fp32_patterns, from_config, own_state
from replay.models.wrappers import language_model, own_class

_IN_A_ROUTER = re.compile(r"(^|\.)(gate|router)(\.|$)")
_IN_A_MULTIMODAL_WRAPPER = re.compile(r"language_model|text_model|vision|visual")
_TOKENIZER_FILES = ("tokenizer*", "vocab*", "*.model", "tekken.json")


def fp32_names(model: nn.Module) -> set[str]:
    """The entries of the stock model's state dict that stay in fp32 when the rest is in half precision or quantised.

    They are those that transformers lists, those that the architecture itself creates in fp32, and the routers'
    selection biases. `model` may be wrapped, sharded or on the meta device, in any dtype. Each call builds the
    architecture on the meta device, so keep the result.
    """
    stock = language_model(model)
    with torch.device("meta"):
        half = from_config(own_class(stock), copy.deepcopy(stock.config), torch.bfloat16)
    patterns = fp32_patterns(half)
    return _deciding_routes(half) | {
        name
        for name, tensor in half.state_dict().items()
        if tensor.dtype == torch.float32 or (tensor.is_floating_point() and any(re.search(p, name) for p in patterns))
    }


def round_buffers(model: nn.Module, dtype: torch.dtype) -> None:
    """Give the stored buffers of an fp32 model the dtype that a load in `dtype` would. MiniMax multiplies by some."""
    buffers = dict(model.named_buffers())
    if stored := {name for name in buffers.keys() & model.state_dict() if buffers[name].dtype == torch.float32}:
        for name in stored - fp32_names(model):
            buffers[name].data = buffers[name].to(dtype)


def selection_biases(model: nn.Module) -> set[str]:
    """The biases that a router, or the block around it, adds to the scores to balance its experts.

    Real ones drift to a common offset, at which a step of bf16 exceeds the gaps between experts. A parameter that is
    just called `bias` belongs to a linear layer, and must keep the dtype of its matrix.
    """
    return {
        f"{path}.{name}"
        for path, module in model.named_modules()
        if _IN_A_ROUTER.search(path) or "experts" in children(module)
        for name, tensor in own_state(module)
        if "bias" in name and not (name == "bias" and isinstance(tensor, nn.Parameter))
    }


def _deciding_routes(model: nn.Module) -> set[str]:
    """The selection biases, and the routers' tensors that transformers would spare only under fp16, as LongCat's."""
    patterns = fp32_patterns(model, under_fp16=True)
    in_routers = filter(_IN_A_ROUTER.search, model.state_dict())
    return selection_biases(model) | {name for name in in_routers if any(re.search(p, name) for p in patterns)}


def load_model(
    name: str,
    *,
    dtype: torch.dtype | str,
    revision: str | None = None,
    attention: str | None = None,
    trust_remote_code: bool = False,
    multimodal: bool = False,
    **options: Any,
) -> Any:
    """A transformers model in eval mode, with its `fp32_names` unrounded. An adapter comes applied to its base.

    Args:
        dtype: Or its name, or "auto" for the checkpoint's.
        multimodal: Load a checkpoint's vision tower too, if it has one. An adapter overrules this: its tensors' names
            fit either the multimodal wrapper or the text model, and that one is loaded.
        options: For `from_pretrained`, such as `device_map`.

    Raises:
        ReplayError: If anything cannot be read, or the adapter does not fit its base tensor for tensor.
    """
    import transformers

    config = load_config(name, revision=revision, trust_remote_code=trust_remote_code)
    is_adapter = adapter_settings(name, revision) is not None
    base, base_revision = _base(name, revision)
    with _explained(f"the model {name}"):
        has_wrapper = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        if is_adapter and has_wrapper:
            multimodal = type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or _is_for_wrapper(name, revision)
        auto = (
            transformers.AutoModelForImageTextToText
            if has_wrapper and multimodal
            else transformers.AutoModelForCausalLM
        )
        with also_loaded_in_fp32(_deciding_routes):
            model, report = auto.from_pretrained(
                base,
                revision=base_revision,
                dtype=dtype,
                attn_implementation=attention,
                trust_remote_code=trust_remote_code,
                output_loading_info=True,
                **options,
            )
        if is_adapter and base == name:  # transformers applies one that lies beside its base
            _require_match(model, report["missing_keys"], report["unexpected_keys"])
    return model if base == name else with_adapter(model, name, revision=revision).get_base_model()


def with_adapter(model: Any, name: str, *, revision: str | None = None, trainable: bool = False) -> Any:
    """`model` as a PEFT model with the saved adapter `name`, which must fit it tensor for tensor."""
    import peft

    with _explained(f"the adapter {name}"):
        adapted = peft.PeftModel.from_pretrained(model, name, revision=revision, is_trainable=trainable)
        if adapted.active_peft_config.is_prompt_learning:
            raise ReplayError("It is a learnt prompt, which would shift the recorded positions. Use LoRA.")
        saved = peft.load_peft_weights(name, "cpu", revision=revision)
        held = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
        if saved.keys() == held.keys():
            # PEFT renames tensors as if they came from an older transformers, and so loses some of Laguna's.
            for key, tensor in held.items():
                tensor.copy_(saved[key])
        else:  # only this call says what that renaming left unmatched
            _require_match(model, *adapted.load_adapter(name, "default", is_trainable=trainable, revision=revision))
    return adapted


def _require_match(model: nn.Module, missing: Iterable[str], unexpected: Iterable[str]) -> None:
    if unmatched := sorted({*missing, *unexpected}):
        raise ReplayError(
            f"{len(unmatched)} tensors, such as {unmatched[0]}, are in only one of the adapter and the "
            f"{type(model).__name__}. Check base_model_name_or_path in its adapter_config.json."
        )


def load_config(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """The checkpoint's transformers config. For an adapter, its base's."""
    from transformers import AutoConfig

    base, revision = _base(name, revision)
    if Path(base).is_absolute() and not Path(base).is_dir():
        whose = "" if base == name else f", the base of the adapter {name}"
        raise ReplayError(f"There is no folder {base}{whose}. A model is a hub name or a folder with a config.json.")
    with _explained(f"the model {name}"):
        return AutoConfig.from_pretrained(base, revision=revision, trust_remote_code=trust_remote_code)


def stored_tensors(name: str, revision: str | None = None) -> dict[str, str]:
    """Each tensor's file, or nothing if the checkpoint is not in safetensors. For an adapter, its base's."""
    from safetensors import safe_open

    name, revision = _base(name, revision)
    with _explained(f"the model {name}"):
        with suppress(ReplayError), safe_open(checkpoint_file(name, "model.safetensors", revision), "pt") as file:
            return dict.fromkeys(file.keys(), "model.safetensors")
        with suppress(ReplayError):
            index = checkpoint_file(name, "model.safetensors.index.json", revision)
            return json.loads(index.read_bytes())["weight_map"]
    return {}


def checkpoint_file(name: str, file: str, revision: str | None = None) -> Path:
    """A file of a folder or of a hub model, which is downloaded if need be."""
    from transformers.utils import cached_file

    with _explained(f"{file} of {name}"):
        return Path(cached_file(name, file, revision=revision))


def load_architecture(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any:
    """The model on the meta device, with its generation config. No weights are read or downloaded."""
    from transformers import AutoModelForCausalLM, GenerationConfig

    config = load_config(name, revision=revision, trust_remote_code=trust_remote_code)
    with _explained(f"the model {name}"), torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    base, revision = _base(name, revision)
    with suppress(OSError):  # A checkpoint need not have one.
        model.generation_config = GenerationConfig.from_pretrained(base, revision=revision)
    return model


def load_tokenizer(name: str, *, revision: str | None = None, trust_remote_code: bool = False) -> Any | None:
    """The checkpoint's tokenizer, or `None` if it has none. An adapter without one gets its base's."""
    from transformers import AutoTokenizer

    for source, version in dict.fromkeys([(name, revision), _base(name, revision)]):
        folder = Path(source)
        if folder.is_dir() and not any(any(folder.glob(pattern)) for pattern in _TOKENIZER_FILES):
            continue
        with _explained(f"the tokenizer of {source}"):
            tokenizer = AutoTokenizer.from_pretrained(source, revision=version, trust_remote_code=trust_remote_code)
        # Without its files, a tokenizer class still loads, and knows nothing but its special tokens.
        if len(tokenizer) > len(tokenizer.all_special_ids) + 1:
            return tokenizer
    return None


def stop_tokens_of(generation_config: Any, tokenizer: Any) -> list[int]:
    """The tokens that end a reply."""
    listed = generation_config.eos_token_id
    return sorted({*(listed if isinstance(listed, list) else [listed]), tokenizer.eos_token_id} - {None})


def adapter_settings(name: str, revision: str | None = None) -> dict[str, Any] | None:
    """The contents of adapter_config.json, or `None` for a whole model."""
    from transformers.utils import find_adapter_config_file

    if Path(name).is_absolute() and not Path(name).is_dir():
        return None
    with _explained(f"the model {name}"):
        file = find_adapter_config_file(name, revision=revision)
        return None if file is None else json.loads(Path(file).read_bytes())


def _base(name: str, revision: str | None) -> tuple[str, str | None]:
    """The name and revision of the whole model: `name` itself, or the one that its adapter was trained on."""
    adapter = adapter_settings(name, revision)
    if adapter is None or (Path(name) / "config.json").exists():
        return name, revision
    if not (base := adapter.get("base_model_name_or_path")):
        raise ReplayError(f"The adapter {name} names no base. Set base_model_name_or_path in its adapter_config.json.")
    # A folder has no revisions, so one that is given with it can only mean the base's.
    return base, revision if revision and Path(name).is_dir() else adapter.get("revision")


def _is_for_wrapper(adapter: str, revision: str | None) -> bool:
    import peft

    return any(map(_IN_A_MULTIMODAL_WRAPPER.search, peft.load_peft_weights(adapter, "cpu", revision=revision)))


@contextmanager
def _explained(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # transformers, the hub, safetensors and PEFT share no error type
        raise ReplayError(f"Cannot load {what}: {error}") from error
