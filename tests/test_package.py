"""The package's shape: what it imports, and in which direction."""

import ast
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
LAYERS = [
    *("errors", "io", "distributed", "values", "transfer", "settings", "sampling", "models", "precision", "metrics"),
    *("rollouts", "routing", "logprobs", "losses", "scoring", "generation", "step", "samplers"),
    *("agents", "diagnostics", "integrations", "cli"),
]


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


def imports():
    """Each file of the source, with the dotted names that it imports."""
    for file in [*(ROOT / "replay").rglob("*.py"), *(ROOT / "trainers").rglob("*.py")]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                home = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((file.relative_to(ROOT), f"{home}{each.name}".split(".")) for each in node.names)


def test_each_layer_imports_only_from_those_below_it():
    for file, (package, *inside) in imports():
        if file.parts[0] == "replay" and file != Path("replay/__init__.py"):
            assert package != "trainers", file
            if package == "replay":
                assert LAYERS.index(inside[0]) <= LAYERS.index(file.parts[1].removesuffix(".py")), (file, inside)


def test_private_names_are_imported_in_one_module():
    importers = {str(file) for file, parts in imports() if any(re.match("_[^_]", part) for part in parts)}
    assert importers == {"replay/models/internals.py"}


def test_the_architecture_page_names_every_layer():
    page = (ROOT / "docs/architecture.md").read_text()
    assert [layer for layer in LAYERS if not re.search(rf"`{layer}(/|\.py)`", page)] == []
