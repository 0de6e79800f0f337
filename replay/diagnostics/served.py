"""Compare the settings that a server reports with the model's.

Both engines report their flags, vLLM only in development mode. Neither reports its checkpoint's config.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import nn

from replay.diagnostics.diagnosis import Finding
from replay.errors import ReplayError
from replay.models.wrappers import language_model, text_config
from replay.samplers.connection import Client, Connection
from replay.values import get

# What a RoPE setting is where a config leaves it out. Versions of transformers differ in which they write down.
_ROPE_DEFAULTS = {"partial_rotary_factor": 1.0, "beta_fast": 32, "beta_slow": 1, "truncate": True}
_RENAMED_ROPE_TYPES = {"su": "longrope", "mrope": "default"}
_UNQUANTISED_CACHES = ("auto", "bf16", "bfloat16", "float16", "float32")
_LONGEST_VALUE = 40


@dataclass(frozen=True)
class Setting:
    """One setting on both sides. `server` means nothing unless it `is_reported`; None is a setting that is off."""

    name: str
    server: Any
    model: Any
    differs: bool = False
    is_reported: bool = True

    @property
    def server_text(self) -> str:
        return _text(self.server) if self.is_reported else "not reported"

    @property
    def model_text(self) -> str:
        return _text(self.model)


class _Reader(Connection):
    engine = "The server"


def read_settings(client: Client, kind: str, model: nn.Module) -> tuple[str, Any, tuple[Setting, ...], list[str]]:
    """The engine's name, its model's, the settings, and a sentence on what it does not report."""
    info = None
    with suppress(ReplayError):  # vLLM outside development mode, or a gateway that hides the path
        (info,) = client.run(_Reader(client, client.config.urls[0]).call, [("/server_info?config_format=json",)])
    if kind == "vllm":
        engine, config = "vLLM", get(info, "vllm_config")
        flags, cache = get(config, "model_config"), get(get(config, "cache_config"), "cache_dtype")
        name, overrides = get(flags, "model"), get(flags, "hf_overrides")
    else:
        engine, flags, cache = "SGLang", info, get(info, "kv_cache_dtype")
        name, overrides = get(info, "model_path"), get(info, "json_model_override_args")

    stock, method, dtype = language_model(model), get(flags, "quantization"), get(flags, "dtype", "auto")
    own_method = get(get(stock.config, "quantization_config"), "quant_method")
    own_method = getattr(own_method, "value", own_method)
    # An engine names a method after its kernel, as in awq_marlin.
    is_same = str(own_method) in str(method) if own_method and method else own_method == method
    # vLLM names its checkpoint's method too, and SGLang only its flag's.
    knows_method = method is not None or (kind == "vllm" and flags is not None)
    settings = (
        *_compare_rope(_rope(_as_dict(overrides)), _rope(text_config(model).to_dict())),
        Setting("quantisation", method, own_method, knows_method and not is_same, knows_method),
        Setting("kv_cache_dtype", cache, None, cache not in (None, *_UNQUANTISED_CACHES), cache is not None),
        # Half precision on one side alone is the usual set-up, and the yardstick allows for it.
        Setting("dtype", _dtype(dtype), _dtype(stock.dtype), False, dtype != "auto"),
    )
    hidden = ", ".join(each.name for each in settings if not each.is_reported)
    why = "It reports its flags, and not the config.json of its checkpoint."
    if kind == "vllm" and flags is None:
        why = "It reports its flags at /server_info, with VLLM_SERVER_DEV_MODE=1."
    notes = [f"{engine} does not report {hidden}, so only its samples can show a difference there. {why}"]
    return engine, name, settings, notes if hidden else []


def setting_findings(settings: Sequence[Setting]) -> Iterator[Finding]:
    differing = [each for each in settings if each.differs]
    if rope := [each for each in differing if each.name.startswith("rope.")]:
        fix = (
            "Use one RoPE on both sides. Drop it from the server's --hf-overrides (vLLM) or --json-model-override-args "
            "(SGLang), or put the same rope_parameters into the config.json that the trainer loads."
        )
        yield Finding("rope_differs", _evidence(rope), fix, _details(rope))
    if others := [each for each in differing if each not in rope]:
        fix = (
            "Serve the trainer's checkpoint without --quantization and --kv-cache-dtype. If the server is quantised on "
            "purpose, replay its routes and correct the rest with importance weights."
        )
        yield Finding("quantisation_differs", _evidence(others), fix, _details(others))


def _evidence(settings: Sequence[Setting]) -> str:
    pairs = (f"{each.name} {each.server_text} (the model: {each.model_text})" for each in settings)
    return f"The server reports {', '.join(pairs)}."


def _details(settings: Sequence[Setting]) -> dict[str, Any]:
    return {each.name: {"server": each.server, "model": each.model} for each in settings}


def _compare_rope(served: Mapping[str, Any], own: Mapping[str, Any]) -> Iterator[Setting]:
    for key in {**own, **served}:
        theirs, ours = served.get(key), own.get(key, _ROPE_DEFAULTS.get(key.rpartition(".")[2]))
        yield Setting(f"rope.{key}", theirs, ours, key in served and theirs != ours, key in served)


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE settings of a config in the old or the new spelling. Those of one type of layer are `type.key`."""
    config = get(config, "text_config", config)
    given = _as_dict(get(config, "rope_scaling")) | _as_dict(get(config, "rope_parameters"))
    by_type = {f"{name}.": each for name, each in given.items() if isinstance(each, dict)}
    if not by_type and (theta := get(config, "rope_theta")):
        given = {"rope_theta": theta} | given
    found = {}
    for prefix, each in (by_type or {"": given}).items():
        if kind := each.get("rope_type") or each.get("type"):
            found[f"{prefix}rope_type"] = _RENAMED_ROPE_TYPES.get(str(kind), kind)
        others = {key: value for key, value in each.items() if key not in ("type", "rope_type") and value is not None}
        found |= {prefix + key: value for key, value in others.items()}
    return found


def _as_dict(value: Any) -> dict[str, Any]:
    """SGLang gives its overrides as JSON text."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = json.loads(value)
    return value if isinstance(value, dict) else {}


def _dtype(value: Any) -> str:
    return str(value).removeprefix("torch.")


def _text(value: Any) -> str:
    text = "none" if value is None else " ".join(str(value).split())
    return text if len(text) <= _LONGEST_VALUE else text[: _LONGEST_VALUE - 1] + "…"
