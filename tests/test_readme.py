"""The README's ways in, each run exactly as printed."""

import re
import shlex
import tarfile
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import replay
from replay.cli import main
from replay.models.loading import load_model
from tests.models import DATA, GRANITE, tiny_model
from tests.rollout_factory import sample_experiences

ROOT = Path(__file__).parents[1]


def snippet(containing):
    """The one code block of the README that holds this text."""
    blocks = re.findall(r"(?s)```\w+\n(.*?)```", (ROOT / "README.md").read_text())
    (block,) = (each for each in blocks if containing in each)
    assert len([line for line in block.splitlines() if line]) <= 5
    return block


def run(containing, **names):
    exec(snippet(containing), names)
    return names


def assert_replayed(names):
    sampled = replay.collate(names["experiences"]).sampler_logprobs
    torch.testing.assert_close(names["scores"].logprobs, sampled, atol=2e-5, rtol=0)
    assert names["scores"].metrics["routing/replayed_share"] == 1


def granite_shaped():
    shape = {"vocab_size": 49155, "num_hidden_layers": 24, "num_local_experts": 32, "num_experts_per_tok": 8}
    return tiny_model("granitemoe", **shape, max_position_embeddings=512)


def real_granite():
    model = load_model(GRANITE, dtype="float32").requires_grad_(False)
    model.model.layers[-1].requires_grad_()
    return model


@pytest.mark.parametrize("make", [granite_shaped, pytest.param(real_granite, marks=pytest.mark.real_model)])
def test_the_bundled_responses_give_a_gradient(make, monkeypatch):
    monkeypatch.chdir(ROOT)
    names = run("replay.policy_loss(", model=(model := make()))
    assert names["advantages"].abs().sum() > 0 and names["scores"].metrics["routing/replayed_share"] == 1
    gradients = torch.cat([each.grad.flatten() for each in model.model.layers[-1].parameters()])
    assert gradients.isfinite().all() and gradients.abs().sum() > 0


def test_a_trainers_tensors_are_replayed():
    batch = replay.collate(sample_experiences(model := tiny_model(), prompts=1, sampling=replay.Sampling()))
    prompt = batch.experiences[0].prompt_length, 0
    tensors = {"completion_mask": F.pad(batch.mask, prompt), "logprobs": F.pad(batch.sampler_logprobs, prompt)}
    tensors |= {"input_ids": batch.input_ids, "attention_mask": batch.attention_mask, "routed_experts": batch.routes}
    assert_replayed(run("replay.from_tensors(", model=model, **tensors))


def test_generate_is_replayed():
    assert_replayed(names := run("replay.generate(", model=tiny_model(), input_ids=torch.tensor([[5, 6], [7, 8]])))
    assert names["scores"].metrics["support/replayed_share"] == 1


@pytest.mark.parametrize(
    ("line", "verdict"), [(0, "No finding in the data"), pytest.param(1, "Healthy", marks=pytest.mark.real_model)]
)
def test_the_doctor_examines_a_dump(line, verdict, tmp_path, monkeypatch, capsys):
    with tarfile.open(DATA / "trainer_dumps.tar.xz") as archive:
        (tmp_path / "rollout_0.pt").write_bytes(archive.extractfile("slime/0.pt").read())
    (tmp_path / "data").symlink_to(ROOT / "data")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(shlex.split(snippet("replay doctor").splitlines()[line])[1:])
    assert stop.value.code == 0 and verdict in capsys.readouterr().out
