"""What is known about particular router classes: which are tested, which need a rule, which cannot be replayed."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from replay.errors import ReplayError
from replay.routing import rules

Size = int | Callable[[Any], int] | None

# Folders of `transformers.models` whose routers the test suite checks against independent formulas.
_TESTED_FOLDERS = """
    afmoe aria axk1 axk2 bailing_hybrid beam cohere2_moe dbrx deepseek_ocr2 deepseek_v2 deepseek_v3 deepseek_v32
    deepseek_v4 dots1 dots3_note ergo ernie4_5_moe ernie4_5_vl_moe exaone_moe flex_olmo flint gemma4 glm4_moe
    glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa gpt_oss granitemoe granitemoe_swa granitemoehybrid granitemoeshared
    hunyuan_v1_moe hy_v3 hy_v4 hy_v4_vl inkling inkling2 jamba jetmoe kimi_linear kolibri1 kolibri1_1 laguna lara_mini
    lfm2_moe llama4 longcat_flash mellum mimo_v2_flash minicpm5_moe minimax minimax_m2 minimax_m3_vl mistral4
    mistral_large4 mixtral muse_spark nemotron_h olmoe phimoe qwen2_moe qwen3_5_moe qwen3_moe qwen3_next
    qwen3_omni_moe qwen3_vl_moe qwen4_exp qwen4_moe solar_open step3p7 unlimited_ocr zaya
"""
TESTED = frozenset(f"transformers.models.{name}.modeling_{name}" for name in _TESTED_FOLDERS.split())

REFUSED = {
    "DogeCDMoE": "doge picks experts by product keys, and its full forward pass mixes router logits across tokens",
    "Inkling2LoopTopKRouter": "inkling2_loop runs a layer several times per token, and routes have one row per layer",
}

# Second sets of experts in a layer, which the layer axis of a payload has no room for. They keep their own choice.
NOT_REPLAYED = frozenset({"JetMoeAttention"})

# A lookup table may name an expert twice for one token.
HASH_ROUTER = "DeepseekV4HashRouter"


class UnsupportedRouter(ReplayError):
    """The model has experts, but their routes can be neither forced nor recorded."""


@dataclass(frozen=True)
class Registration:
    forward: Callable[..., Any] | None = None
    top_k: Size = None
    num_experts: Size = None
    verify: bool = True


_BUILT_IN = {
    "PhimoeTopKRouter": Registration(rules.sparsemixer, verify=False),
    HASH_ROUTER: Registration(rules.token_hash, verify=False),
}
_registered: dict[type, Registration] = {}


def register_router(
    router_class: type[nn.Module],
    *,
    forward: Callable[..., Any] | None = None,
    top_k: Size = None,
    num_experts: Size = None,
    verify: bool = True,
) -> None:
    """Declare that `router_class`, or a subclass, is the module that chooses a layer's experts.

    Only needed for a router that is not found, or is refused, on its own.

    Args:
        router_class: The router, or the whole MoE block if the choice is made there.
        forward: For a router that does not choose by one `topk` over all experts. While routes are forced or recorded,
            `forward(module, choose, *args, **kwargs)` runs in place of the module's own. It must get its expert ids
            `[tokens, K]` from `choose(scores)`, where `scores [tokens, experts]` are logits, or from
            `choose(scores, own=ids)` if the router would not pick the K highest.
        top_k: Experts per token, or a function of the module, if no attribute or config field has a usual name for it.
        num_experts: The number of ids to choose from, in the same way.
        verify: Whether to check on first use that foreign routes reach the experts with non-zero weights.
    """
    if not (isinstance(router_class, type) and issubclass(router_class, nn.Module)):
        raise ReplayError(f"register_router takes a subclass of nn.Module, such as type(router), not {router_class!r}.")
    _registered[router_class] = Registration(forward, top_k, num_experts, verify)


def registrations() -> dict[type, Registration]:
    """A snapshot, by which a cache can tell that a router has been registered since."""
    return dict(_registered)


def registration(module: nn.Module) -> Registration | None:
    for cls in type(module).__mro__:
        if cls in _registered:
            return _registered[cls]
        if cls.__name__ in _BUILT_IN and cls.__module__ in TESTED:
            return _BUILT_IN[cls.__name__]
    return None
