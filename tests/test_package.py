"""The package's shape: what it imports, and in which direction."""

import ast
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = ["metrics", "rollouts", "routing", "logprobs", "losses", "scoring", "diagnostics", "integrations", "cli"]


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
