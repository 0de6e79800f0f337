"""What programs written against the package rely on."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import replay

ROOT = Path(__file__).parents[1]
LAYERS = ["metrics", "rollouts", "routing", "logprobs", "losses", "scoring", "diagnostics", "integrations", "cli"]

# Positional parameters in order, then keyword-only ones. Later releases may add keyword options and nothing else.
SIGNATURES = {
    "Sampling": ("temperature top_k top_p", "min_p repetition_penalty presence_penalty frequency_penalty logit_bias"),
    "Experience": ("", "tokens prompt_length logprobs routed_experts support action_mask sampling logprob_kind reward"),
    "Support": ("ids counts logprobs replayed", ""),
    "decode": ("response", "request config sampling logprob_kind"),
    "join": ("turns", ""),
    "load": ("path", "config sampling logprob_kind"),
    "save": ("experiences path", ""),
    "collate": ("experiences", ""),
    "score": ("model batch", "routes support layout entropy_grad rebuild_support load_balancing"),
    "force_routes": ("model routes", "load_balancing"),
    "record_routes": ("model", "load_balancing"),
    "token_logprobs": ("logits tokens", "support temperature"),
    "linear_logprobs": ("hidden weight tokens", "support temperature bias logit_transform"),
    "group_advantages": ("rewards groups", ""),
    "policy_loss": ("logprobs sampler_logprobs advantages mask", "recipe old_logprobs members totals"),
    "totals": ("masks", ""),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_public_signatures_hold(name):
    parameters = inspect.signature(getattr(replay, name)).parameters.values()
    positional, keywords = (part.split() for part in SIGNATURES[name])
    assert [each.name for each in parameters if each.kind != each.KEYWORD_ONLY] == positional
    assert set(keywords) <= {each.name for each in parameters}


def test_every_export_loads_with_only_torch_numpy_and_einops():
    script = "\n".join(
        [
            "import sys, torch, numpy, einops",
            "packages = lambda: {name.split('.')[0] for name in sys.modules} - sys.stdlib_module_names",
            "before = packages()",
            "from replay import *",
            "print(*packages() - before)",
        ]
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split() == ["replay"]


def test_each_layer_imports_only_from_those_below_it():
    for file in (ROOT / "replay").rglob("*.py"):
        layer = file.relative_to(ROOT / "replay").parts[0]
        above = LAYERS[LAYERS.index(layer) + 1 :] if layer in LAYERS else []
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                assert not node.module.startswith(("trainers", *(f"replay.{name}" for name in above))), file
