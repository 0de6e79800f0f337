"""examples/own_loop.py and the code in the docs."""

import re
import runpy
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

import replay
from replay.losses import PRESETS
from replay.metrics import describe
from tests.models import tiny_model
from tests.rollout_factory import dense_logprobs, sample_experiences
from trainers.quickstart.task import build_tokenizer

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example():
    yield runpy.run_path(str(ROOT / "examples" / "own_loop.py"))
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(scope="module")
def experiences():
    return sample_experiences(tiny_model(), prompts=2, group_size=4)


@pytest.mark.parametrize("accumulation", [1, 3, 4])
def test_one_sgd_step_is_the_policy_gradient_whatever_the_accumulation(example, experiences, accumulation):
    batch = replay.collate(experiences)
    advantages = replay.group_advantages(batch.rewards, batch.groups)
    expected = tiny_model()
    (-(advantages[:, None] * dense_logprobs(expected, batch)).sum() / batch.mask.sum()).backward()
    torch.optim.SGD(expected.parameters(), lr=1).step()

    accelerator, model = Accelerator(gradient_accumulation_steps=accumulation, cpu=True), tiny_model()
    prepared = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1))
    metrics = example["update"](accelerator, *prepared, batch, advantages)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert metrics["mismatch/tokens"] == batch.mask.sum()


def test_the_example_runs_from_files(example, experiences, tmp_path, capsys):
    tiny_model().save_pretrained(tmp_path)
    build_tokenizer().save_pretrained(tmp_path)
    replay.save([replace(each, info={"answer": 7}) for each in experiences], tmp_path / "rollouts.parquet")
    example["main"](str(tmp_path), tmp_path / "rollouts.parquet", samples_per_step=4)
    assert re.findall(r"step (\d): k1 -?0.000\d, k3 0.0000", capsys.readouterr().out) == ["0", "1"]


@pytest.mark.parametrize("page", ["losses.md", "metrics.md"])
def test_the_code_in_the_docs_runs(page, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(encoding="utf-8"), re.DOTALL)
    assert blocks
    (tmp_path / "page.py").write_text("\n".join(blocks), encoding="utf-8")
    runpy.run_path(str(tmp_path / "page.py"))


def test_the_losses_page_lists_every_preset_and_only_real_keys():
    page = (ROOT / "docs" / "losses.md").read_text(encoding="utf-8")
    assert [name for name in PRESETS if f"`{name}`" not in page] == []
    keys = re.findall(r"`((?:mismatch|loss|weight|rejected|discarded|support|policy)/[\w*]+)`", page)
    assert keys
    assert [key for key in keys if describe(key) is None] == []
