"""Checkpoints that are written while the run goes on, and the model folder in them."""

import shutil
import threading

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from replay import ReplayError
from replay.models import export
from tests.trainers.runs import assert_same_weights, rows, run, weights
from trainers import snapshot
from trainers.loading import load_trainable
from trainers.policy import Policy


def test_the_run_learns_on_during_a_save_which_keeps_the_weights_of_its_own_step(shop, tmp_path, monkeypatch):
    settings, folder = (*shop.recorded, "checkpoint.every=2"), tmp_path / "slow"
    write, learn, learnt, shown = snapshot.write_tensors, Policy.learn, threading.Event(), []

    def stalled_write(*arguments, **metadata):
        assert learnt.wait(60), "the loop waited for the disk"
        write(*arguments, **metadata)

    def watched_learn(policy, updates, rule, step, *others):
        metrics = learn(policy, updates, rule, step, *others)
        if step == 2:
            shown.extend(path.name for path in (folder / "checkpoints").iterdir())
            learnt.set()
        return metrics

    with monkeypatch.context() as patch:
        patch.setattr(snapshot, "write_tensors", stalled_write)
        patch.setattr(Policy, "learn", watched_learn)
        run(folder, *settings, "steps=3")
    assert shown == ["partial-000002"]
    run(tmp_path / "short", *settings, "steps=2")
    saved, expected = (each / "checkpoints/step-000002" for each in (folder, tmp_path / "short"))
    assert_same_weights(saved, expected)
    moments = [load_file(each / "optimizer/00000.safetensors") for each in (saved, expected)]
    torch.testing.assert_close(*moments, rtol=0, atol=0)


def test_a_save_that_fails_in_the_background_stops_the_run_and_is_tried_again(shop, tmp_path, monkeypatch):
    write, failures = snapshot.write_tensors, [OSError("the disk hiccuped")]

    def fail_once(*arguments, **metadata):
        if failures:
            raise failures.pop()
        write(*arguments, **metadata)

    monkeypatch.setattr(snapshot, "write_tensors", fail_once)
    with pytest.raises(ReplayError, match=r"partial-000001: the disk hiccuped.*\nThe run is saved in"):
        run(tmp_path, *shop.recorded, "steps=9", "checkpoint.every=1")
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == [f"step-{len(rows(tmp_path)):06d}"]


def test_the_model_keeps_the_tensors_that_transformers_does_not_load(shop, tmp_path, monkeypatch):
    source = shutil.copytree(shop.folder / "model", tmp_path / "source/model")
    extra = {"mtp.norm.weight": torch.randn(4).bfloat16(), "model.layers.2.mlp.experts.0.up_proj.weight": torch.ones(2)}
    save_file(load_file(shop.folder / "model/model.safetensors") | extra, source / "model.safetensors")
    monkeypatch.setattr(export, "_MOST_BYTES", 30_000)
    for steps in (1, 2):
        run(tmp_path / "run", *shop.recorded, f"model.name={source}", f"steps={steps}", "resume=true")
    stored = weights(tmp_path / "run")
    torch.testing.assert_close({key: stored.pop(key) for key in extra}, extra, rtol=0, atol=0)
    run(tmp_path / "plain", *shop.recorded, "steps=2")
    torch.testing.assert_close(stored, weights(tmp_path / "plain"), rtol=0, atol=0)
    _, report = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model", output_loading_info=True)
    assert not report["missing_keys"]


def test_a_model_with_tensors_that_a_save_would_drop_is_refused_before_training(shop, tmp_path, monkeypatch):
    def load_with_a_scale(*arguments):
        model = load_trainable(*arguments)
        model.lm_head.register_buffer("weight_scale_inv", torch.ones(1))
        return model

    monkeypatch.setattr("trainers.policy.load_trainable", load_with_a_scale)
    with pytest.raises(ReplayError, match=r"could not be saved.*lm_head\.weight_scale_inv"):
        run(tmp_path, *shop.recorded)


def test_a_tensor_with_a_shard_missing_is_not_read(tmp_path):
    place = '{"weight": {"saved_offsets": [2, 0]}}'
    snapshot.write_tensors({"weight": torch.ones(2, 3)}, tmp_path / "00001.safetensors", DCP_SHARDING_INFO=place)
    with pytest.raises(ReplayError, match="only a part of weight"):
        snapshot.read_shards(tmp_path, {"weight": torch.empty(4, 3)})
