"""The manual's links lead somewhere, and the README's snippet runs."""

import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import replay
from tests.models import tiny_model
from tests.rollout_factory import sample_experiences

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", page.read_text())
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_named_recipes_exist(page):
    text = page.read_text()
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)(?:#([^)]*))?\)", re.sub(r"(?s)```.*?```", "", text)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), anchor
    for path in re.findall(r"\bconfigs/[\w/]+\.yaml", text):
        assert (ROOT / path).exists(), path


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text()] == []


def test_the_readme_snippet_gives_gradients_and_metrics(tmp_path):
    model, logged = tiny_model(), []
    samples = [replace(each, reward=float(n), group=0) for n, each in enumerate(sample_experiences(model))]
    replay.save(samples, tmp_path / "rollouts")
    (snippet,) = re.findall(r"(?s)```python\n(.*?)```", PAGES[0].read_text())
    names = {"model": model, "device": "cpu", "wandb": SimpleNamespace(log=logged.append)}
    exec(snippet.replace("rollouts.jsonl", str(tmp_path / "rollouts")), names)
    assert model.lm_head.weight.grad.abs().sum() > 0
    assert logged[0]["routing/replayed_share"] == 1
    assert logged[0]["mismatch/k3"] == pytest.approx(0, abs=1e-8)
