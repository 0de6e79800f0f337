"""Programs written against a release keep working. Later releases may add names and optional parameters."""

import json
from pathlib import Path

import pytest

from tests import released
from trainers.cli import main

PINNED = json.loads((Path(__file__).parent / "data" / "released_api.json").read_text())


def test_every_name_is_there_and_takes_the_same_calls():
    current = released.names()
    assert sorted(PINNED["names"].keys() - current.keys()) == []
    for name, before in PINNED["names"].items():
        if before is None:
            continue
        now = current[name]
        positional = [each for each in before if each[1].startswith("POSITIONAL")]
        assert now[: len(positional)] == positional, name
        assert [each for each in before if each not in now] == [], name
        added = [each for each in now if each not in before and not each[1].startswith("VAR")]
        assert [each for each in added if each[2] == "required"] == [], name


@pytest.mark.parametrize("command", PINNED["flags"])
def test_the_replay_command_keeps_its_flags(command):
    assert set(PINNED["flags"][command]) <= set(released.flags()[command])


def test_the_trainer_keeps_its_flags(tmp_path, capsys):
    (tmp_path / "run.yaml").write_text("steps: 7")
    assert main(["seed=3", "--config", str(tmp_path / "run.yaml"), "--print-config", "optimizer.lr=0.5"]) == 0
    assert {"steps: 7", "seed: 3", "  lr: 0.5"} <= set(capsys.readouterr().out.splitlines())


def test_config_keys_keep_their_defaults():
    assert PINNED["config_defaults"].items() <= released.config_defaults().items()


@pytest.mark.parametrize("part", ["metric_keys", "presets"])
def test_metric_keys_and_presets_stay(part):
    assert set(PINNED[part]) <= set(getattr(released, part)())
