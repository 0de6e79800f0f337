"""Every MoE family of transformers, with the settings that make its gating rule and its head matter."""

import json
from dataclasses import dataclass, field
from functools import cache

import pytest
import torch
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForImageTextToText

from tests.families.gating import Gating, PerExpertScale, Sparsemixer, UnitNorm, WithSharedExperts, WithSkip
from tests.models import DATA, randomise, tiny_model

MULTIMODAL_CONFIGS = json.loads((DATA / "tiny_multimodal_configs.json").read_text())


@dataclass(frozen=True)
class Family:
    """`settings` go on top of the tiny (text) config. `head` says what happens around the output projection."""

    gating: object
    settings: dict = field(default_factory=dict)
    head: str = ""
    note: str = ""

    def with_head(self, head, **settings):
        return Family(self.gating, self.settings | settings, head, self.note)

    def noting(self, note):
        return Family(self.gating, self.settings, self.head, note)


def scaled(score, renormalised=True, by="routed_scaling_factor", **settings):
    return Family(Gating(score, renormalised, 2.5), {by: 2.5, **settings})


SOFTMAX = Family(Gating("softmax"))
SOFTMAX_NORM_ON = Family(Gating("softmax"), {"norm_topk_prob": True})
SOFTMAX_NORM_OFF = Family(Gating("softmax", renormalised=False), {"norm_topk_prob": False})
SIGMOID = Family(Gating("sigmoid"))
SIGMOID_NORM_ON = Family(Gating("sigmoid"), {"norm_topk_prob": True})
SIGMOID_NORM_OFF = Family(Gating("sigmoid", renormalised=False), {"norm_topk_prob": False})
DEEPSEEK_V2 = scaled("softmax", renormalised=False)
DEEPSEEK_V3 = scaled("sigmoid", norm_topk_prob=True)
GRANITE = SOFTMAX.with_head("scale", logits_scaling=0.4)
SOFTCAP = {"head": "softcap", "final_logit_softcapping": 1.5}


def each(names, family):
    return dict.fromkeys(names.split(), family)


FAMILIES = {
    **each("aria_text gpt_oss hunyuan_v1_moe minimax mixtral qwen3_5_moe_text qwen3_vl_moe", SOFTMAX),
    **each("lara_mini mellum qwen3_moe qwen3_next qwen3_omni_moe_thinker qwen4_exp_text", SOFTMAX_NORM_ON),
    **each("flex_olmo olmoe qwen2_moe qwen4_moe_text", SOFTMAX_NORM_OFF),
    **each("granitemoe granitemoe_swa granitemoehybrid granitemoeshared", GRANITE),
    **each("deepseek_ocr2 deepseek_v2 unlimited_ocr", DEEPSEEK_V2),
    **each("axk1 axk2 bailing_hybrid deepseek_v3 deepseek_v32 dots1 dots3_note_text exaone_moe glm4_moe", DEEPSEEK_V3),
    **each("glm4_moe_lite glm4v_moe glm5_next glm_moe_dsa hy_v4 hy_v4_vl kimi_linear mimo_v2_flash", DEEPSEEK_V3),
    **each("minicpm5_moe nemotron_h param2moe sarvam_mla sarvam_moe solar_open", DEEPSEEK_V3),
    **each("minimax_m2 minimax_m3_vl_text step3p7", SIGMOID),
    **each("flint kolibri1", SIGMOID_NORM_ON),
    "kolibri1_1": SIGMOID_NORM_OFF,
    "afmoe": scaled("sigmoid", by="route_scale"),
    "beam": SIGMOID_NORM_ON.with_head(**SOFTCAP),
    "cohere2_moe": SOFTMAX.with_head("scale", logit_scale=1.7),
    "dbrx": Family(
        UnitNorm(),
        {
            "ffn_config": {
                "hidden_size": 32,
                "ffn_hidden_size": 32,
                "moe_num_experts": 8,
                "moe_top_k": 2,
                "moe_normalize_expert_weights": 2.0,
            }
        },
    ),
    "deepseek_v4": scaled("sqrt-softplus").noting("Hash layers that the engine left at zero use their lookup table."),
    "ergo": scaled("sigmoid", by="moe_routed_scaling_factor"),
    "ernie4_5_moe": SOFTMAX.with_head("bias", use_bias=True),
    "ernie4_5_vl_moe": SOFTMAX.noting("Text-only input: image tokens go to a second router and are refused."),
    "gemma4_text": Family(PerExpertScale()).with_head(**SOFTCAP),
    "hy_v3": scaled("sigmoid", by="router_scaling_factor"),
    "inkling_text": Family(WithSharedExperts(2.5), {"route_scale": 2.5}).with_head(
        "input scale, padded vocabulary", logits_mup_width_multiplier=0.6, unpadded_vocab_size=120
    ),
    "inkling2_text": scaled("sigmoid").with_head(**SOFTCAP),
    "jamba": Family(Gating("softmax", renormalised=False)),
    "jetmoe": SOFTMAX.noting("The attention experts keep their own choice."),
    "laguna": Family(Gating("sigmoid"), {"moe_router_logit_softcapping": 1.5}),
    "lfm2_moe": scaled("sigmoid", norm_topk_prob=True),
    "llama4_text": Family(Gating("sigmoid", renormalised=False)),
    "longcat_flash": DEEPSEEK_V2.noting("Ids past the real experts name identity experts."),
    "mistral3": scaled("softmax", norm_topk_prob=True).noting("With the `mistral4` text model."),
    "mistral_large4": scaled("softmax").with_head(**SOFTCAP),
    "muse_spark": scaled("sigmoid").with_head("scale, softcap", output_multiplier=0.7, final_logit_softcapping=1.5),
    "phimoe": Family(Sparsemixer(0.6), {"router_jitter_noise": 0.3})
    .with_head("bias", lm_head_bias=True)
    .noting("Uses its inference rule in training mode too, while routes are forced or recorded."),
    "zaya": Family(WithSkip()).with_head("bias", lm_head_bias=True),
}
REFUSED = ("doge", "inkling2_loop_text")


def build(name, dtype=torch.float32):
    """A family's tiny model. A multimodal one comes in its real wrapper, towers included."""
    if name not in CONFIG_MAPPING:
        pytest.skip(f"this version of transformers has no {name}")
    settings = FAMILIES[name].settings if name in FAMILIES else {}
    model = (
        _multimodal(name, settings).to(dtype)
        if name in MULTIMODAL_CONFIGS
        else tiny_model(name, dtype=dtype, **settings)
    )
    for key, table in model.state_dict().items():
        if key.endswith("tid2eid"):  # DeepSeek-V4's table from token to experts starts as zeros
            scores = torch.rand(len(table), 8, generator=torch.Generator().manual_seed(0))
            table.copy_(scores.topk(table.shape[1]).indices)
    return model


shared = cache(build)


def _multimodal(name, settings):
    config = json.loads(json.dumps(MULTIMODAL_CONFIGS[name]))  # transformers edits the dicts it is given
    config["text_config"] |= settings
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = AutoModelForImageTextToText.from_config(AutoConfig.for_model(name, **config))
        randomise(model)
    return model.eval()
