"""What the report says before its first plot, and what it does not plot."""

from pathlib import Path

import numpy as np
import pytest

import replay
from replay import ReplayError, ReplayWarning
from replay.diagnostics.report import write_report
from replay.diagnostics.report.layout import View
from replay.diagnostics.report.learning import judge_learning
from replay.diagnostics.report.runs import Run, read_runs
from tests.diagnostics.report.steps import MARKUP, Page, model
from tests.diagnostics.report.test_report import write_rows
from tests.rollout_factory import sample_experiences
from trainers.config.load import dump_config, load_config

RAMP = np.linspace(0.1, 0.8, 100)


def judged(rewards, key="reward/mean", **settings):
    return judge_learning(Run("run", {step: {key: each} for step, each in enumerate(rewards, 1)}, None, settings))


def opening(*folders):
    text = Page(write_report(folders, folders[0] / "report.html")).text
    return " ".join(text[: text.index("The plots need JavaScript")].split())


@pytest.mark.parametrize(
    ("trend", "verdict"),
    [
        (RAMP, "It learned"),
        (RAMP[::-1], "It got worse"),
        (np.r_[RAMP, np.full(30, 0.15)], "It learned, then collapsed"),
        (np.r_[RAMP, np.full(30, 0.65)], "It learned"),
        (np.full(100, 0.4), "No clear change"),
        (RAMP[::20], "Too early to tell"),
    ],
)
def test_the_verdict_follows_the_trend_through_noise(trend, verdict):
    noise = np.random.default_rng(0).normal(0, 0.05, len(trend))
    assert judged(trend + noise).verdict == judged(100 * (trend + noise) - 500).verdict == verdict


@pytest.mark.parametrize("steps", [6, 20, 200])
def test_noise_alone_is_seldom_called_a_change(steps):
    runs = np.random.default_rng(1).normal(0.5, 0.1, (300, steps))
    assert sum(judged(each).verdict != "No clear change" for each in runs) <= 3


def test_rewards_that_cannot_show_learning():
    assert judged([0.1] * 40).verdict == "No clear change"
    assert judged([np.nan] * 40).verdict == judged(RAMP, "loss/total").verdict == "Learning was not measured"
    assert judged(RAMP, **{"data.rollouts": "file"}).verdict == "Learning was not measured"
    assert judged(RAMP, "eval/reward").evidence == "Held-out reward rose from 0.132 to 0.768 (means of 10 steps)."


def test_a_trainers_report_opens_with_model_settings_learning_and_attention(tmp_path):
    rows = [{"step": step, "reward/mean": each, "mismatch/k1": 0.2} for step, each in enumerate(RAMP, 1)]
    for name, routes in (("on", "true"), ("off", "false")):
        given = ["model.name=org/moe", "data.prompts=org/maths", "reward.functions=[a:b]", f"replay.routes={routes}"]
        config = load_config(None, [*given, f"output_dir={name}", "loss.preset=gspo", "sampler.kind=vllm"])
        (write_rows(tmp_path / name, *rows) / "config.yaml").write_text(dump_config(config))
    text = opening(tmp_path / "on", tmp_path / "off")
    parts = ["org/moe", "loss.preset gspo", "on replay.routes=true It learned", "mismatch/k1 ends at 0.2"]
    parts += ["off replay.routes=false"]
    assert sorted(parts, key=text.index) == parts
    headlines = text[: text.index("All ")]
    assert "precision" not in headlines and "replay.routes" not in headlines


def test_a_monitors_settings_are_shown_as_text_and_without_secrets(tmp_path):
    secrets = {"wandb": {"api_key": "SECRET"}, "hub_token": "SECRET", "url": "http://me:SECRET@127.0.0.1/"}
    settings = {"model": MARKUP, "data": Path("sums.jsonl"), "eos_token": "<end>", "reject": [{"low": 2}], **secrets}
    replay.Monitor(output_dir=tmp_path, settings=settings).log({"reward/mean": 1}, 1)
    text = opening(tmp_path)
    assert all(words in text for words in ("onerror", "data sums.jsonl", "eos_token <end>", "reject.0.low 2"))
    assert "SECRET" not in text and "img" not in {tag for tag, _ in Page(tmp_path / "report.html").tags}
    with pytest.raises(ReplayError, match="settings must be a dict"):
        replay.Monitor(settings=["lr"])


@pytest.mark.parametrize("text", ["a: [", "- a", "a: &a {b: *a}", "a: !!python/name:os.getcwd"])
def test_unreadable_settings_cost_only_the_settings(tmp_path, text):
    (write_rows(tmp_path, {"step": 1}) / "config.yaml").write_text(text)
    with pytest.warns(ReplayWarning, match="config.yaml cannot be read"):
        assert "were not recorded" in opening(tmp_path)


def test_aliases_that_stand_for_a_billion_settings_are_cut_short(tmp_path):
    lines = ["k0: &k0 {a: 1}", *(f"k{n + 1}: &k{n + 1} [{f'*k{n}, ' * 10}]" for n in range(9))]
    (write_rows(tmp_path, {"step": 1}) / "config.yaml").write_text("\n".join(lines))
    assert len(read_runs([tmp_path])[0].settings) == 2000


def test_an_exact_samplers_rounding_is_not_plotted_but_small_real_values_are(tmp_path):
    with replay.Monitor(output_dir=tmp_path) as monitor:
        for step in range(3):
            batch = replay.collate(sample_experiences(model(), lengths=(5, 9), seed=step))
            scores = replay.score(model(), batch)
            out = replay.policy_loss(scores.logprobs, batch.sampler_logprobs, batch.rewards, batch.mask)
            logged = monitor.log(scores.metrics + out.metrics, step, batch=batch, scores=scores)
            monitor.log({"train/learning_rate": step * 1e-9, "mine": step * 1e-12, "check/gap": step * 1e-4}, step)
    assert 0 < logged["mismatch/k3"] < 1e-10
    page = Page(write_report(tmp_path, tmp_path / "report.html"))
    assert "Noise (k3): 0" in page.text
    assert not {"Bias (k1)", "Noise (k3)", "k3 by position", View.LOG_RATIOS.value} & page.figures.keys()
    assert [title for title in page.figures if title.startswith("mismatch/") and "ppl" not in title] in (
        [],
        ["mismatch/tokens"],
    )
    for key, unit in {"train/learning_rate": 1e-9, "mine": 1e-12, "check/gap": 1e-4}.items():
        assert page.figures[key][0]["data"][0]["y"] == [0, unit, 2 * unit]
