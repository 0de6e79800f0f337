import re
from pathlib import Path

import torch

from replay.routing import families


def test_the_examples_run_in_order(monkeypatch, capsys):
    monkeypatch.setattr(families, "_registered", {})
    page = (Path(__file__).parents[2] / "docs" / "routing.md").read_text(encoding="utf-8")
    names = {"__name__": "docs"}
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
    assert capsys.readouterr().out == "0.0\n"
    assert torch.equal(names["run"].routes, names["routes"])
    assert names["run"].disagreement.any()
