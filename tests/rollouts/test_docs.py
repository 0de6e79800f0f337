import re
from dataclasses import fields
from pathlib import Path

import pytest

from replay import Experience
from replay.rollouts.files.saved import COLUMNS

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("page", "names"), [("rollouts.md", [field.name for field in fields(Experience)]), ("storage.md", COLUMNS)]
)
def test_the_page_is_complete_and_its_examples_run(page, names, monkeypatch):
    monkeypatch.chdir(ROOT)
    text = (ROOT / "docs" / page).read_text()
    assert [name for name in names if f"`{name}`" not in text] == []
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    exec("\n".join(examples), {})
