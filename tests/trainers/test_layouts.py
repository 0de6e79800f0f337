"""Each layout on gloo ranks against one process. The runs of one size share a launch."""

import os
import tarfile
from contextlib import chdir
from dataclasses import replace
from functools import cache
from unittest import mock

import pytest
import torch
from torch.distributed.tensor import DTensor

from replay import ReplayError, ReplayWarning
from tests.distributed import experts_or_shards, needs_expert_groups, run_ranks
from tests.models import DATA, tiny_model
from tests.trainers.runs import STEADY_ADAM, Workshop, assert_same_weights, rows, run, untimed
from trainers import load_config, policy, train
from trainers.config.layout import Layout, layout_of
from trainers.loading import plan_sharding
from trainers.policy import Policy

EXPERTS = experts_or_shards(2)
CASES = {
    2: [
        ("shard: true", "every_term"),
        (EXPERTS, "every_term"),
        ("sequence: 2, shard: false", "every_term"),
        (f"{EXPERTS}, sequence: 2", "online"),
        ("shard: true", "lora_on_experts"),
        (EXPERTS, "dense_reference"),
    ],
    4: [
        (f"{EXPERTS}, sequence: 2", "every_term"),
        (f"{EXPERTS}, sequence: 2", "one_sequence"),
        (f"{experts_or_shards(4)}, sequence: 2", "lora"),
        (EXPERTS, "one_sequence"),
        ("sequence: 4", "one_sequence"),
        ("shard: true", "one_sequence"),
    ],
}
EVERY_TERM = (
    "loss={preset: gspo, weight: {name: truncate, normalize: true}, kl: {coef: 0.1}, entropy_bonus: 0.01, "
    "load_balancing: 0.1}"
)


def settings_of(shop, name):
    steps = ("steps=2", "optimizer={name: sgd, lr: 0.02, max_grad_norm: 0.1}", "batch.micro_tokens=20")
    on_experts = "model.lora={rank: 2, target_modules: [q_proj, lm_head], target_parameters: [experts.down_proj]}"
    reference = f"loss={{kl: {{coef: 0.1}}, reference: {shop.folder / 'dense'}}}"
    recomputed = "model.gradient_checkpointing=true"
    return {
        "every_term": (*shop.recorded, *steps, EVERY_TERM, recomputed, "batch.minibatches=2", "steps=1"),
        "lora_on_experts": (*shop.recorded, *steps, on_experts),
        "dense_reference": (*shop.recorded, *steps, reference, "model.freeze_router=true", "steps=1"),
        "lora": (*shop.recorded, *steps, "model.lora.rank=4", "loss.kl.coef=0.1", recomputed),
        "one_sequence": (*shop.recorded, *steps, f"data.rollouts={shop.folder / 'lonely.parquet'}", "steps=1"),
        "online": (*shop.online, *steps, "check.samples=2", "batch.micro_tokens=40"),
    }[name]


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    """With fewer key heads than ranks, and a tied embedding whose rows do not divide among them."""
    shop = Workshop(tmp_path_factory.mktemp("wide"), num_attention_heads=4, vocab_size=131, tie_word_embeddings=True)
    first, *others = shop.experiences
    silent = [replace(each, action_mask=[False] * each.completion_length) for each in others]
    shop.with_rollouts(shop.folder / "lonely.parquet", [first, *silent])
    tiny_model("qwen3", vocab_size=131).save_pretrained(shop.folder / "dense")
    return shop


def watched_run(folder, settings):
    """Each update's whole gradient, and the parameters that this rank holds at the end."""
    gradients, held, clip = [], [], policy.clip_gradients

    def watch(parameters, limit):
        held[:] = parameters
        gradients.append([each.grad.full_tensor() if isinstance(each, DTensor) else each.grad.clone() for each in held])
        return clip(held, limit)

    with mock.patch.object(policy, "clip_gradients", watch):
        run(folder, *settings)
    return gradients, [(each.to_local() if isinstance(each, DTensor) else each).detach().clone() for each in held]


def on_ranks(rank, function, calls):
    os.environ.update(LOCAL_WORLD_SIZE=os.environ["WORLD_SIZE"], MASTER_ADDR="127.0.0.1")
    return [function(*arguments) for arguments in calls]


@pytest.fixture(scope="module")
def launch(shop, tmp_path_factory):
    @cache
    def results(ranks):
        """Each case's folder, and what each rank saw."""
        folders = [tmp_path_factory.mktemp("layout") for _ in CASES[ranks]]
        settings = [(*settings_of(shop, name), f"parallel={{{layout}}}") for layout, name in CASES[ranks]]
        by_rank = run_ranks(on_ranks, watched_run, list(zip(folders, settings, strict=True)), world_size=ranks)
        return dict(zip(CASES[ranks], zip(folders, *by_rank, strict=True), strict=True))

    return results


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "layout", "name"), [(ranks, *case) for ranks in CASES for case in CASES[ranks]])
def test_a_layout_gives_the_gradients_metrics_and_weights_of_one_process(shop, launch, tmp_path, ranks, layout, name):
    folder, *results = launch(ranks)[layout, name]
    expected, whole = watched_run(tmp_path, settings_of(shop, name))
    assert max(float(each.abs().max()) for each in expected[-1]) > 0.01
    for gradients, held in results:
        torch.testing.assert_close(gradients, expected, rtol=0, atol=1e-6)
        if name.startswith("lora") or "shard: false" in layout:
            torch.testing.assert_close(held, results[0][1], rtol=0, atol=0)
        else:
            assert sum(map(torch.numel, held)) == pytest.approx(sum(map(torch.numel, whole)) / ranks, rel=0.02)
    assert_same_weights(folder, tmp_path, atol=1e-6)
    for shared, alone in zip(rows(folder), rows(tmp_path), strict=True):
        # It is twice the sum of a sequence's log ratios, where one logprob's last bit in fp32 is already worth 1e-6.
        squared, tokens = "mismatch/chi2_sequence", max(each.completion_length for each in shop.experiences)
        assert shared.pop(squared) / (2 * tokens) == pytest.approx(alone.pop(squared) / (2 * tokens), abs=1e-6)
        assert untimed(shared) == pytest.approx(untimed(alone), rel=1e-6, abs=1e-6)


def resume(folder, *settings):
    with chdir(folder):
        train(load_config("run/config.yaml", ["output_dir=run", "resume=true", *settings]))


@pytest.mark.slow
def test_runs_resume_under_other_layouts_and_numbers_of_ranks_and_from_format_1(shop, tmp_path):
    starts = {"full": (*shop.recorded, STEADY_ADAM), "lora": (*shop.recorded, STEADY_ADAM, "model.lora.rank=4")}
    for name, settings in starts.items():
        run(tmp_path / name / "run", *settings, "steps=1")
        run(tmp_path / name / "straight", *settings, "steps=4")
    with tarfile.open(DATA / "checkpoint_v1.tar.xz") as archive:
        archive.extractall(tmp_path / "old", filter="data")

    calls = [(tmp_path / name, "steps=2", f"parallel={{{EXPERTS}, sequence: 2}}") for name in ("full", "lora", "old")]
    run_ranks(on_ranks, resume, calls, world_size=4)
    assert_same_weights(tmp_path / "old/run", tmp_path / "old/expected", atol=1e-5)
    plain = "parallel={shard: true, experts: 1, sequence: 1}"
    run_ranks(on_ranks, resume, [(tmp_path / name, "steps=3", plain) for name in starts])
    for name in starts:
        resume(tmp_path / name, "steps=4")
        assert_same_weights(tmp_path / name / "run", tmp_path / name / "straight", atol=1e-6)


@pytest.mark.parametrize(
    ("settings", "ranks", "launcher_shards", "expected"),
    [
        ("{}", 4, False, Layout(4)),
        ("{}", 4, True, Layout(4, is_sharded=True)),
        ("{shard: true}", 1, True, Layout(1)),
        ("{experts: 2}", 4, False, Layout(4, 2, 1, True)),
        ("{sequence: 2, shard: false}", 4, False, Layout(4, 1, 2, False)),
    ],
)
def test_the_settings_and_the_launcher_decide_the_layout(settings, ranks, launcher_shards, expected):
    assert layout_of(load_config(None, [f"parallel={settings}"]), ranks, launcher_shards) == expected


@pytest.mark.parametrize(
    ("family", "ranks", "settings", "reason"),
    [
        ("qwen3_moe", 4, ["parallel.experts=3"], "must divide the number of ranks, which is 4"),
        ("qwen3_moe", 1, ["parallel.sequence=2"], "must divide the number of ranks, which is 1"),
        ("qwen3_moe", 2, ["parallel={experts: 2, shard: false}"], "parallel.experts divides it"),
        ("qwen3_moe", 2, ["parallel.sequence=2", "replay.layout=padded"], "replay.layout=padded rules out"),
        ("qwen3_moe", 4, ["parallel.sequence=4"], "2 attention heads cannot be divided among 4"),
        ("qwen3_moe", 2, ["parallel.sequence=2", "model.attention=eager"], "runs eager attention"),
        ("qwen3_next", 2, ["parallel.sequence=2"], "has linear_attention layers"),
        ("qwen3_moe", 6, ["parallel.experts=2"], "8 experts cannot be stored evenly on 6 ranks"),
        ("qwen3_moe", 16, ["parallel.shard=true"], "some rank would hold none of its 8 experts"),
        ("qwen3", 2, ["parallel.experts=2"], "it has no experts"),
        pytest.param("dbrx", 2, ["parallel.experts=2"], "no plan to send tokens", marks=needs_expert_groups),
        pytest.param(
            "qwen3_moe",
            2,
            ["parallel.experts=2", "model.lora={rank: 2, target_parameters: [experts.down_proj]}"],
            "adapters on the routed experts",
            marks=needs_expert_groups,
        ),
    ],
)
def test_a_layout_that_cannot_work_is_refused_from_the_config_alone(tmp_path, family, ranks, settings, reason):
    tiny_model(family).config.save_pretrained(tmp_path)
    config = load_config(None, [f"model.name={tmp_path}", "data.rollouts=none", *settings])
    with pytest.raises(ReplayError, match=reason):
        plan_sharding(config, layout_of(config, ranks), torch.device("cpu"))


def test_expert_groups_are_refused_with_a_cure_where_transformers_has_none(tmp_path, monkeypatch):
    monkeypatch.delattr("transformers.distributed.DistributedConfig.ep_size", raising=False)
    tiny_model("qwen3_moe").config.save_pretrained(tmp_path)
    config = load_config(None, [f"model.name={tmp_path}", "data.rollouts=none", "parallel.experts=2"])
    with pytest.raises(ReplayError, match=r"which transformers 5\.27 has .* parallel\.shard=true"):
        plan_sharding(config, layout_of(config, 2), torch.device("cpu"))


def test_a_launcher_that_offloads_and_recomputes_still_trains(shop, tmp_path, monkeypatch):
    for variable in ("ACCELERATE_USE_FSDP", "FSDP_OFFLOAD_PARAMS", "FSDP_ACTIVATION_CHECKPOINTING"):
        monkeypatch.setenv(variable, "true")
    learn, recomputes = Policy.learn, []
    monkeypatch.setattr(
        Policy,
        "learn",
        lambda self, *args: recomputes.append(self.model.is_gradient_checkpointing) or learn(self, *args),
    )
    with pytest.warns(ReplayWarning, match="fsdp_offload_params"):
        run(tmp_path, *shop.recorded, "steps=1")
    assert recomputes == [True]


def test_fsdp1_is_refused(shop, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    monkeypatch.setenv("FSDP_VERSION", "1")
    with pytest.raises(ReplayError, match="fsdp_version"):
        run(tmp_path / "run", *shop.recorded)
    assert not (tmp_path / "run").exists()
