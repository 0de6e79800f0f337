"""The doctor on the data alone: Granite's real rollouts, and a tiny model's with the trainer's logprobs beside them."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import replay
from replay import ReplayError, Sampling
from tests.diagnostics.doctor.planting import causes, changed, perturbed, rollouts
from tests.diagnostics.doctor.test_command import run
from tests.models import GRANITE_ROLLOUTS, tiny_model
from tests.rollout_factory import dense_logprobs


@pytest.fixture(scope="module")
def granite():
    return list(replay.load(GRANITE_ROLLOUTS))


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@torch.no_grad()
def dumped(trainer, experiences, support=True):
    logprobs = dense_logprobs(trainer, replay.collate(experiences), support=support)
    return [replace(each, info={"trainer_logprobs": row}) for each, row in zip(experiences, logprobs, strict=True)]


def moved(values, shift, fill):
    return F.pad(values, (0, 0) * (values.ndim - 1) + (shift, -shift), value=fill)


def test_sound_data_has_no_finding_and_is_not_called_healthy(capsys, tmp_path):
    status, out, _ = run(capsys, GRANITE_ROLLOUTS, "--json", "--html", tmp_path / "page.html")
    result = json.loads(out, parse_constant=pytest.fail)
    assert (status, result["verdict"], result["undecided"], result["remedies"]) == (0, "needs_model", [], [])
    assert (result["tokens"], result["logprob_kind"]) == (2761, "processed")
    assert result["single_member_share"] == pytest.approx(0.54, abs=0.01)
    page = (tmp_path / "page.html").read_text()
    assert "No finding in the data alone" in page and "Healthy:" not in page


def test_what_the_data_lacks_is_listed_with_its_cure(granite):
    text = " ".join(str(replay.doctor(None, changed(granite[:4], routed_experts=None, support=None))).split())
    assert "Missing routes in 4 sequences" in text and "--return-sampling-mask" in text
    assert "mismatch itself was not measured" in text and "Pass --model" in text and "Healthy" not in text


@pytest.mark.parametrize("shift", [-8, -1, 1, 2])
def test_shifted_routes_show_in_the_tokens_that_repeat(granite, shift):
    spoilt = changed(granite, routed_experts=lambda routes: moved(routes, shift, -1))
    (finding,) = replay.doctor(None, spoilt).findings
    assert (finding.cause, finding.details["shift"]) == ("routes_shifted", shift)
    assert not replay.doctor(None, spoilt, routes=False).findings


def test_routes_that_ignore_the_tokens_are_doubted(granite):
    diagnosis = replay.doctor(None, changed(granite, routed_experts=lambda rows: rows[torch.randperm(len(rows))]))
    assert not diagnosis.findings and "may belong to other samples" in diagnosis.undecided[0]


@pytest.mark.parametrize("shift", [-1, 1, 3])
def test_shifted_logprobs_show_in_supports_of_one(granite, shift):
    (finding,) = replay.doctor(None, changed(granite, logprobs=lambda each: moved(each, shift, torch.nan))).findings
    assert (finding.cause, finding.details) == ("logprobs_shifted", {"shift": shift})


def test_logprobs_from_before_truncation_show_in_supports_of_one_unless_they_are_labelled(model):
    raw = rollouts(model, Sampling(0.1, top_p=0.5), reports="raw", masks=True)
    assert causes(replay.doctor(None, raw)) == ["raw_logprobs"]
    assert causes(replay.doctor(None, changed(raw, logprob_kind="raw"))) == []


def test_the_trainers_row_is_the_mismatch_of_the_dump(model):
    samples = dumped(perturbed(model, 0.02), rollouts(model))
    log_ratios = torch.cat([each.info["trainer_logprobs"] - each.logprobs for each in samples])
    diagnosis = replay.doctor(None, [*samples, replace(samples[0], info={})])
    (remedy,) = diagnosis.remedies
    assert (remedy.name, diagnosis.verdict) == ("trainer", "needs_model")
    assert remedy.k1.value == pytest.approx(-log_ratios.mean().item(), abs=1e-6)
    assert remedy.k3.value == pytest.approx((log_ratios.expm1() - log_ratios).mean().item(), rel=1e-3)
    worst = diagnosis.worst_tokens[0]
    assert abs(worst.trainer_logprob - worst.sampler_logprob) == pytest.approx(log_ratios.abs().max().item(), rel=1e-3)
    assert replay.doctor(model, samples).remedies[-1] == remedy


@pytest.mark.parametrize(
    ("cause", "make"),
    [
        ("hidden_truncation", lambda model: dumped(model, rollouts(model, Sampling(top_p=0.95)))),
        ("hidden_truncation", lambda model: dumped(model, rollouts(model, Sampling(top_k=8), masks=True), False)),
        ("raw_logprobs", lambda model: dumped(model, rollouts(model, Sampling(0.5), reports="raw", size=(24, 4, 16)))),
        ("large_mismatch", lambda model: dumped(perturbed(model, 0.5), rollouts(model))),
        ("logprobs_shifted", lambda model: changed(dumped(model, rollouts(model)), logprobs=lambda each: each.roll(1))),
    ],
)
def test_the_trainers_logprobs_name_a_cause(model, capsys, tmp_path, cause, make):
    replay.save(make(model), tmp_path)
    status, out, _ = run(capsys, tmp_path, "--json")
    assert (status, [finding["cause"] for finding in json.loads(out)["findings"]]) == (1, [cause])


def test_a_few_tokens_give_no_finding(model):
    samples = dumped(perturbed(model, 0.5), rollouts(model, size=(1, 1, 3)))
    diagnosis = replay.doctor(None, samples)
    assert diagnosis.verdict == "needs_model" and "too few tokens" in diagnosis.undecided[0]


def test_mistakes_are_named(granite, capsys):
    with pytest.raises(ReplayError, match=r"line 1.*trainer_logprobs has 1 entries"):
        replay.doctor(None, changed(granite[:1], info={"trainer_logprobs": [0.0]}))
    with pytest.raises(ReplayError, match="None of the 0 samples"):
        replay.doctor(None, [])
    with pytest.raises(ReplayError, match="fp32"):
        replay.doctor(None, granite, fp32=True)
    status, _, err = run(capsys, GRANITE_ROLLOUTS, "--dtype", "float32")
    assert status == 2 and "Pass --model" in err
