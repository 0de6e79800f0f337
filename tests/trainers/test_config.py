import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import pytest
import yaml

from replay import ReplayError
from replay.losses import PPO, Recipe, Truncate
from trainers import load_config
from trainers.cli import main
from trainers.config.load import dump_config
from trainers.config.preflight import build_rule
from trainers.config.reference import markdown, sections
from trainers.config.schema import Config, LossConfig

ROOT = Path(__file__).parents[2]
NAMED = ["model.name=some/model", "data.prompts=some/data"]


def test_overrides_beat_the_file_and_the_file_beats_the_defaults(tmp_path):
    (tmp_path / "run.yaml").write_text(
        "steps: 7\nmodel: {name: m}\ndata: {prompts: p}\noptimizer: {lr: 1e-3, eps: 1e-6}"
    )
    config = load_config(tmp_path / "run.yaml", ["optimizer.lr=2e-5", "reward.functions=[a:b,c:d]"])
    assert (config.steps, config.optimizer.lr, config.optimizer.eps, config.seed) == (7, 2e-5, 1e-6, 0)
    assert config.reward.functions == ["a:b", "c:d"]


def test_the_quick_starts_settings_apply_only_without_a_model():
    assert load_config(None, ["steps=3"]).sampler.embedded.precision == "int4"
    assert load_config(None, NAMED).sampler.embedded.precision == "bf16"
    assert load_config(ROOT / "configs/quickstart.yaml") == load_config()


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ("optimizer.lrr=1", "optimizer.lr"),
        ("optimiser.lr=1", "optimizer.lr"),
        ("stpes=1", "steps"),
        ("lr=1", "optimizer.lr"),
        ("optimizer.learning_rate=1", "optimizer.lr"),
        ("model.lora.r=4", "model.lora.rank"),
        ("model.lora.rnak=4", "model.lora.rank"),
        ("sampler.temperature=1", "rollout.temperature"),
        ("sampler.server.ulr=x", "sampler.server.url"),
    ],
)
def test_a_misspelt_key_suggests_the_right_one(typo, meant):
    with pytest.raises(ReplayError, match=rf"no setting .* Did you mean {meant}\?"):
        load_config(None, [typo])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["steps=-1"], "steps is -1.*greater than or equal to 0"),
        (["optimizer.lr=.nan"], "optimizer.lr is nan"),
        (["sampler.kind=vlm"], "'embedded', 'vllm' or 'sglang'"),
        (["steps"], "key.sub=value"),
        (["steps=[1"], "not YAML"),
        (["steps=${nowhere}"], "nowhere"),
        (["data.system_prompt=Solve ${x^2}$"], "for the characters themselves"),
        ([*NAMED, "optimizer=3"], "optimizer is a section"),
        (["resume=true"], "needs the output_dir"),
        (["model.name=m"], "set data.prompts"),
        (["data.prompts=p"], "set model.name"),
        ([*NAMED, "data.rollouts=r"], "not both"),
        (["model.name=m", "data.rollouts=r", "evaluation.prompts=p"], "need a sampler"),
        (["batch.minibatches=99"], "cannot exceed rollout.groups"),
        (["reward.weights=[1,2]"], "one of reward.weights for each"),
        (["reward.functions=a:b"], r"Write a list, as in \[a:b\]"),
        (["cpu_threads=0"], "^cpu_threads is 0"),
        (["sampler.server.url=localhost:1"], "http://HOST:PORT"),
        (["sampler.server.url=http://127.0.0.1:1"], "Set sampler.kind"),
        (["sampler.server.api_key_env=sk-123"], "Name of the environment variable"),
        (["model.lora.target_modules=[q_proj]"], "Set model.lora.rank"),
        (["evaluation.prompts=p"], "set model.name"),
    ],
)
def test_bad_settings_are_named(overrides, message):
    with pytest.raises(ReplayError, match=message):
        load_config(None, overrides)


@pytest.mark.parametrize("content", [None, "steps: [1", "- 1\n- 2", "steps: 1\nsteps: 2", "!!python/name:os.getcwd"])
def test_an_unreadable_file_is_named(tmp_path, content):
    if content is not None:
        (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(ReplayError, match=r"run\.yaml"):
        load_config(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    "text", ["End with #### and the number", "Note: it's brief", "007", "[a]", r"Use \boxed{}", "no"]
)
def test_text_on_the_command_line_is_taken_as_it_is(text):
    assert load_config(None, [f"data.system_prompt={text}"]).data.system_prompt == text


def test_a_dotted_key_in_a_file_is_told_to_nest(tmp_path):
    (tmp_path / "run.yaml").write_text("optimizer.lr: 1e-5")
    with pytest.raises(ReplayError, match="write lr indented under `optimizer:`"):
        load_config(tmp_path / "run.yaml")


def test_a_path_may_start_at_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert load_config(None, [*NAMED, "model.name=~/m"]).model.name == str(tmp_path.resolve() / "m")


def test_a_dumped_config_reads_back_the_same(tmp_path):
    config = load_config(ROOT / "configs/qwen3_30b_vllm.yaml", [r"data.system_prompt='Pay \${x}'", "wandb.name='1e3'"])
    assert config.data.system_prompt == "Pay ${x}"
    (tmp_path / "dump.yaml").write_text(dump_config(config))
    assert load_config(tmp_path / "dump.yaml") == config


@pytest.mark.parametrize("text", ["${x}", r"\${x}", r"a\\${x} \ ${", "$${{", "???", "\\", "é\u00a0\n"])
def test_any_text_survives_the_saved_config(tmp_path, text):
    settings = load_config(None, NAMED).model_dump()
    settings["data"] |= {"system_prompt": text, "template_options": {"tools": [text, {text: [text]}]}}
    config = Config.model_validate(settings)
    (tmp_path / "dump.yaml").write_text(dump_config(config), encoding="utf-8")
    assert load_config(tmp_path / "dump.yaml") == config


def test_a_recipe_may_lie_in_a_folder_with_any_name(tmp_path):
    (folder := tmp_path.resolve() / "${x}").mkdir()
    (folder / "run.yaml").write_text("model: {name: ./m}\ndata: {prompts: p}")
    assert load_config(folder / "run.yaml").model.name == str(folder / "m")


@pytest.mark.parametrize("content", ["", "\n# to do\n", "---\n", "{}", "model:\n  # name: m\n"])
def test_a_file_without_settings_does_not_start_the_quick_start(tmp_path, content):
    (tmp_path / "run.yaml").write_text(content)
    with pytest.raises(ReplayError, match=r"run\.yaml holds no settings"):
        load_config(tmp_path / "run.yaml", ["steps=1"])
    assert load_config(tmp_path / "run.yaml", NAMED) == load_config(None, NAMED)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_as_people_save_it_is_read(tmp_path, encoding):
    text = "model:\r\n  name: m\r\n  lora:\r\n    # rank: 4\r\ndata: {prompts: p, system_prompt: é}\r\ncheck:\r\n"
    (tmp_path / "run.yaml").write_bytes(text.encode(encoding))
    assert load_config(tmp_path / "run.yaml") == load_config(
        None, ["model.name=m", "data={prompts: p, system_prompt: é}"]
    )


@pytest.mark.parametrize("recipe", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.stem)
def test_recipes_load_from_any_folder(recipe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = load_config(recipe)
    build_rule(config)
    inputs = (config.data.rollouts, config.data.prompts, config.evaluation.prompts)
    if recipe.stem == "collapse":  # `make collapse` writes them.
        assert {Path(name).resolve() for name in inputs[1:]} == {ROOT.resolve() / "runs/cipher/prompts.jsonl"}
    else:
        assert all(Path(name).is_file() for name in inputs if name and ".jsonl" in name)


@pytest.mark.parametrize("path", sorted((ROOT / "configs/accelerate").glob("*.yaml")), ids=lambda path: path.stem)
def test_accelerate_reads_its_config_files(path):
    from accelerate.commands.config.config_args import load_config_from_file

    assert load_config_from_file(str(path)).num_processes == yaml.safe_load(path.read_text())["num_processes"]


def test_the_loss_section_spells_every_field_of_a_recipe_and_leaves_its_default_to_the_preset():
    spelt = LossConfig().model_dump(exclude={"preset", "anchor", "reference", "load_balancing"})
    assert spelt == dict.fromkeys(field.name for field in fields(Recipe))


def test_the_loss_section_edits_the_preset():
    edits = ["loss.preset=dapo", "loss.objective.clip_high=0.3", "loss.weight={name: truncate, high: 3}"]
    rule = build_rule(load_config(None, edits))
    assert rule.recipe.objective == PPO(clip_high=0.3, dual_clip=10.0)
    assert rule.recipe.weight == Truncate(high=3) and rule.needs_old_logprobs
    assert build_rule(load_config(None, ["loss.preset=tis", "loss.weight=none"])).recipe.weight is None


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["loss.preset=dappo"], "dapo"),
        (["loss.objective.clip_hihg=1"], "clip_high"),
        (["loss.preset=score_centering", "loss.anchor=old"], "loss.anchor=auto"),
        (["loss.reference=m"], "loss.kl.coef"),
        (["loss.entropy_bonus=-1"], "entropy_bonus"),
        (["loss.ratio_penalty=-1"], "ratio_penalty"),
        (["loss.max_length=0"], "max_length"),
        (["loss.advantages=gae"], "rloo"),
    ],
)
def test_bad_loss_settings_are_named(overrides, message):
    with pytest.raises(ReplayError, match=message):
        build_rule(load_config(None, overrides))


def test_help_explains_every_setting(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    shown = capsys.readouterr().out
    settings = [setting for section in sections() for setting in section.settings]
    assert all(setting.meaning and f"  {setting.key}={setting.default}\n" in shown for setting in settings)


def test_the_docs_page_is_up_to_date():
    assert (ROOT / "docs/configuration.md").read_text() == markdown(), "python -m trainers.config.reference writes it"


def test_a_typo_is_reported_without_a_traceback_and_without_waiting_for_torch():
    script = "import sys, trainers.cli as c; s = c.main(['stpes=1']); sys.exit(99 if 'torch' in sys.modules else s)"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stderr) == (2, "error: There is no setting stpes. Did you mean steps?\n")
