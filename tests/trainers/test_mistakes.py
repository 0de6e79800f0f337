"""Set-ups that cannot do what their author meant."""

import os
import shutil

import pytest

from replay import ReplayError, ReplayWarning
from tests.trainers.runs import run, weights, write_lines


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["reward.functions=[nowhere:f]"], "nowhere cannot be imported"),
        (["rollout.environment=trainers.calculator:enviroment"], "no function 'enviroment'"),
        (["evaluation.prompts=nowhere.jsonl"], "There is no file nowhere.jsonl"),
        ([f"data.prompts={__file__}"], "ends in one of .json"),
        (["sampler.support=false"], "replay.rebuild_support=true"),
        (["loss.preset=score_centering", "sampler.support=false", "replay.support=false"], "sampler.support=true"),
        (["loss.preset=score_centering", "rollout.top_k=0", "rollout.top_p=1"], "set sampler.top_logprobs"),
        (
            ["loss.preset=score_centering", "sampler={kind: vllm, server: {url: 'http://unused.invalid'}}"],
            r"sampler.top_logprobs to rollout.top_k \(8\)",
        ),
    ],
)
def test_these_are_named_before_the_model_loads(shop, tmp_path, monkeypatch, settings, message):
    monkeypatch.setattr("trainers.loop.Policy", lambda *_, **__: pytest.fail("the model was loaded"))
    with pytest.raises(ReplayError, match=message):
        run(tmp_path / "run", *shop.online, *settings)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("targets", ["target_modules: [q_proj, v_prj]", "target_parameters: [experts.v_prj]"])
def test_one_misspelt_lora_target_among_right_ones_is_named(shop, tmp_path, targets):
    with pytest.raises(ReplayError, match="v_prj"):
        run(tmp_path, *shop.recorded, f"model.lora={{rank: 2, {targets}}}")


def test_adapters_are_not_a_model_to_start_from(shop, tmp_path):
    hub_names = "model.lora={rank: 2, target_modules: [q_proj, gate_proj, up_proj, down_proj]}"
    run(tmp_path / "first", *shop.recorded, "steps=1", hub_names)
    assert any("experts" in name for name in weights(tmp_path / "first")), "PEFT finds the fused experts by these names"
    with pytest.raises(ReplayError, match=r"holds adapters.*merge_and_unload"):
        run(tmp_path / "second", *shop.recorded, f"model.name={tmp_path / 'first/model'}")


def test_a_missing_or_damaged_model_is_named(shop, tmp_path):
    settings = (*shop.recorded, f"model.name={tmp_path / 'model'}")
    with pytest.raises(ReplayError, match="There is no folder"):
        run(tmp_path / "run", *settings)
    shutil.copytree(shop.folder / "model", tmp_path / "model")
    os.truncate(tmp_path / "model/model.safetensors", 100)
    with pytest.raises(ReplayError, match="Cannot load the model"):
        run(tmp_path / "run", *settings)


def test_a_check_with_no_samples_left_does_not_claim_agreement(shop, tmp_path, capsys):
    prompts = write_lines(tmp_path / "long.jsonl", [{"prompt": "a" * 999}])
    with pytest.warns(ReplayWarning) as warned, pytest.raises(ReplayError, match="nothing to learn from"):
        run(tmp_path / "run", *shop.online, f"data.prompts={prompts}", "check.samples=2")
    assert any("not compared" in str(warning.message) for warning in warned)
    assert "trainer agree" not in capsys.readouterr().out
