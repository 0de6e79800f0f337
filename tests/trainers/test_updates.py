"""What a step does to the weights, on recorded rollouts."""

import copy
import math
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

import replay
from replay import ReplayError, ReplayWarning
from replay.metrics import describe
from tests.rollout_factory import dense_logprobs
from tests.trainers.runs import ONE_SGD_STEP, Workshop, assert_same_weights, distance, rows, run, untimed, weights
from trainers.config.schema import OptimizerConfig
from trainers.policy import Policy, learning_rate


def opened(folder):
    return AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)


def grpo_advantages(experiences):
    advantages = []
    for experience in experiences:
        group = torch.tensor([other.reward for other in experiences if other.group == experience.group])
        advantages.append((experience.reward - group.mean()) / (group.std() + 1e-6))
    return torch.stack(advantages)


def after_one_plain_step(model, experiences):
    """SGD at rate 1 on the token mean of -A·ratio, from dense logits, one sequence at a time."""
    model, batch = copy.deepcopy(model), replay.collate(experiences)
    ratios = (dense_logprobs(model, batch) - batch.sampler_logprobs).exp()
    (-(grpo_advantages(experiences)[:, None] * ratios * batch.mask).sum() / batch.mask.sum()).backward()
    return {name: (parameter - parameter.grad).detach() for name, parameter in model.named_parameters()}


def assert_weights_are(folder, expected):
    torch.testing.assert_close(dict(opened(folder).named_parameters()), expected, rtol=0, atol=3e-6)


@pytest.mark.parametrize(
    "setting", ["batch.micro_tokens=1", "batch.skip_idle=false", "model.gradient_checkpointing=true", "loss.preset=tis"]
)
def test_a_step_is_the_plain_policy_gradient(shop, tmp_path, setting):
    run(tmp_path, *shop.recorded, *ONE_SGD_STEP, setting)
    assert_weights_are(tmp_path, after_one_plain_step(shop.model, shop.experiences))
    assert distance(tmp_path, shop.folder) > 0.01


@pytest.mark.parametrize("preset", ["vespo", "topr", "m2po", "a3po", "rdc"])
def test_without_mismatch_a_correction_changes_nothing(shop, tmp_path, preset):
    settings = f"loss.preset={preset}", f"replay.routes={preset != 'rdc'}", "batch.micro_tokens=30"
    run(tmp_path, *shop.recorded, *ONE_SGD_STEP, *settings)
    assert_weights_are(tmp_path, after_one_plain_step(shop.model, shop.experiences))


@pytest.mark.parametrize("accumulation", ["1", "4"])
def test_the_launchers_accumulation_setting_does_not_scale_the_gradient(shop, tmp_path, monkeypatch, accumulation):
    monkeypatch.setenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", accumulation)
    run(tmp_path, *shop.recorded, *ONE_SGD_STEP, "batch.micro_tokens=30")
    assert_weights_are(tmp_path, after_one_plain_step(shop.model, shop.experiences))


@pytest.mark.parametrize("lora", [0, 4])
def test_steps_raise_the_logprob_of_rewarded_completions_against_the_others(shop, tmp_path, lora):
    run(tmp_path, *shop.recorded, "steps=3", f"model.lora.rank={lora}")
    batch = replay.collate(shop.experiences)
    gains = (dense_logprobs(opened(tmp_path), batch) - dense_logprobs(shop.model, batch)).sum(1)
    advantages = grpo_advantages(shop.experiences)
    assert gains[advantages > 0].min() > 0 > gains[advantages < 0].max()


def off_policy(experiences):
    """Sampler logprobs that are a little off, so that weights and rules have something to do."""
    generator = torch.Generator().manual_seed(0)
    return [
        replace(e, logprobs=e.logprobs - 0.4 * torch.rand(len(e.logprobs), generator=generator)) for e in experiences
    ]


@pytest.mark.parametrize(
    "loss",
    [
        "{preset: gspo}",
        "{preset: dr_grpo, entropy_bonus: 0.1, load_balancing: 0.1, kl: {coef: 0.1}}",
        "{preset: score_centering}",
        "{weight: {name: truncate, normalize: true}, reject: [{name: k3, high: 0.05}], shrink_denominator: true}",
    ],
)
def test_micro_batches_change_neither_the_weights_nor_the_metrics(shop, tmp_path, loss):
    settings = (*shop.with_rollouts(tmp_path / "r.parquet", off_policy(shop.experiences)), *ONE_SGD_STEP)
    for budget in (1000, 40, 1):
        run(tmp_path / str(budget), *settings, f"loss={loss}", "check.samples=0", f"batch.micro_tokens={budget}")
    [whole] = rows(tmp_path / "1000")
    for budget in ("40", "1"):
        assert_same_weights(tmp_path / budget, tmp_path / "1000", atol=3e-6)
        assert untimed(rows(tmp_path / budget)[0]) == pytest.approx(untimed(whole), rel=1e-3, abs=1e-5)
    assert whole["train/grad_norm"] > 0.01 and all(describe(key) for key in whole if key != "step")


def test_metrics_say_which_tokens_they_cover(shop, tmp_path):
    tokens = [experience.completion_length for experience in shop.experiences]
    run(tmp_path / "skip", *shop.recorded, "steps=1")
    run(tmp_path / "penalty", *shop.recorded, "steps=1", "loss.ratio_penalty=0.1")
    [skip], [penalty] = rows(tmp_path / "skip"), rows(tmp_path / "penalty")
    ran = sum(tokens[:5])  # The sixth has its group's mean reward, and the last group's are equal.
    assert (skip["batch/tokens"], skip["mismatch/tokens"], skip["batch/skipped_sequences"]) == (sum(tokens), ran, 3)
    assert skip["batch/scored_share"] == pytest.approx(ran / sum(tokens))
    assert (penalty["batch/scored_share"], penalty["mismatch/tokens"]) == (1, sum(tokens))
    assert skip["reward/mean"] == 4.5 / 8 and skip["routing/replayed_share"] == 1


def test_equal_rewards_change_nothing_but_mismatch_is_still_measured(shop, tmp_path):
    settings = shop.with_rollouts(tmp_path / "r.parquet", [replace(e, reward=1.0) for e in shop.experiences])
    with pytest.warns(ReplayWarning, match="every advantage is 0"):
        run(tmp_path / "run", *settings, "steps=1")
    assert_same_weights(tmp_path / "run", shop.folder)
    assert rows(tmp_path / "run")[0]["mismatch/tokens"] > 0


def test_truncated_completions_can_be_masked_and_still_set_the_baseline(shop, tmp_path):
    cut = [replace(e, finish_reason="length" if index == 0 else "stop") for index, e in enumerate(shop.experiences)]
    run(
        tmp_path / "run", *shop.with_rollouts(tmp_path / "r.parquet", cut), *ONE_SGD_STEP, "rollout.mask_truncated=true"
    )
    masked = [replace(cut[0], action_mask=[False] * cut[0].completion_length), *cut[1:]]
    assert_weights_are(tmp_path / "run", after_one_plain_step(shop.model, masked))


def test_clipping_bounds_the_step(shop, tmp_path):
    run(tmp_path, *shop.recorded, *ONE_SGD_STEP, "optimizer.max_grad_norm=0.01")
    before = weights(shop.folder)
    moved = torch.cat([(tensor - before[name]).flatten() for name, tensor in weights(tmp_path).items()])
    assert float(moved.norm()) == pytest.approx(0.01, rel=1e-3) and rows(tmp_path)[0]["train/grad_norm"] > 0.1


def not_finite(tokens):
    return tokens.logprobs * math.nan


def test_a_gradient_that_is_not_finite_is_skipped_and_counted(shop, tmp_path):
    with pytest.warns(ReplayWarning, match="not finite"):
        run(tmp_path, *shop.recorded, "steps=1", "batch.epochs=2", f"loss.objective={__name__}:not_finite")
    assert_same_weights(tmp_path, shop.folder)
    assert (rows(tmp_path)[0]["train/skipped_updates"], rows(tmp_path)[0]["train/updates"]) == (2, 0)


@pytest.mark.parametrize("family", ["qwen2_moe", "granitemoe"])
def test_a_frozen_router_stays_as_it_was_while_all_else_moves(tmp_path, family):
    shop = Workshop(tmp_path, family)
    run(tmp_path / "run", *shop.recorded, "steps=1", "model.freeze_router=true")
    before = dict(shop.model.named_parameters())
    still = {name for name, after in opened(tmp_path / "run").named_parameters() if torch.equal(after, before[name])}
    assert still == {name for name in before if ".gate." in name or ".router." in name} and len(still) == 2


def test_small_updates_survive_a_bf16_forward_pass(shop, tmp_path):
    run(tmp_path, *shop.recorded, "steps=1", "model.dtype=bfloat16", "optimizer.lr=1e-6")
    name = "model.layers.0.self_attn.q_proj.weight"
    change = (weights(tmp_path)[name] - weights(shop.folder)[name]).abs()
    assert float(change.median()) == pytest.approx(1e-6, rel=0.05)
    assert 1e-4 < rows(tmp_path)[0]["check/gap"] < 0.05


@pytest.mark.parametrize(("lora", "over"), [(0, ""), (4, ", over: support")])
def test_the_reference_is_the_model_from_before_training(shop, tmp_path, lora, over):
    kl = f"loss.kl={{coef: 0.1, estimator: k2{over}}}"
    settings = (*shop.recorded, f"model.lora.rank={lora}", kl, "optimizer.lr=1e-2")
    run(tmp_path, *settings, "steps=1")
    batch = replay.collate(shop.experiences)
    gaps = dense_logprobs(opened(tmp_path), batch, support=bool(over))
    gaps -= dense_logprobs(shop.model, batch, routes=False, support=bool(over))
    run(tmp_path, *settings, "steps=2", "resume=true")
    expected = float(gaps.detach().square().sum() / 2 / batch.mask.sum())
    for key in ("loss/reference_kl", "loss/reference_kl_support" if over else "loss/reference_kl_vocabulary"):
        assert [row[key] for row in rows(tmp_path)] == pytest.approx([0, expected], rel=1e-3, abs=1e-9)


def test_later_updates_replay_the_trainers_own_first_routes_when_asked(shop, tmp_path, monkeypatch):
    bare = shop.with_rollouts(tmp_path / "r.parquet", [replace(e, routed_experts=None) for e in shop.experiences])
    several = ("steps=1", "batch.minibatches=2", "batch.epochs=2", "optimizer.lr=0.02", "loss.anchor=old")
    run(tmp_path / "r2", *bare, *several, "replay.trainer_routes=true")
    run(tmp_path / "free", *bare, *several)
    # The recording holds the first policy's own routes, so forcing those is what R2 must amount to.
    run(tmp_path / "r3", *shop.recorded, *several)
    assert_same_weights(tmp_path / "r2", tmp_path / "r3", atol=1e-5)
    assert distance(tmp_path / "r2", tmp_path / "free") > 1e-3
    [row] = rows(tmp_path / "r2")
    assert row["train/updates"] == 4 and row["routing/replayed_share"] == 1 and row["routing/disagreement"] > 0
    assert row["mismatch/k3"] < 1e-9, "the anchor is the policy from before all four updates"


def with_bad_expert(experience):
    routes = experience.routed_experts.clone()
    routes[1, 0, 0] = 99
    return replace(experience, routed_experts=routes)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (with_bad_expert, "expert id 99"),
        (lambda e: replace(e, routed_experts=e.routed_experts[:, :1].repeat(1, 5, 1)), "another model"),
        (lambda e: replace(e, support=None), "rebuild_support"),
    ],
)
def test_a_bad_last_sample_stops_the_run_before_any_update(shop, tmp_path, monkeypatch, spoil, message):
    monkeypatch.setattr(Policy, "apply_gradient", lambda *_: pytest.fail("a weight changed"))
    settings = shop.with_rollouts(tmp_path / "bad.parquet", [*shop.experiences[:-1], spoil(shop.experiences[-1])])
    with pytest.raises(ReplayError, match=rf"bad\.parquet.*{message}"):
        run(tmp_path / "run", *settings, "rollout.groups=1", "data.shuffle=false")
    monkeypatch.undo()
    assert run(tmp_path / "run", *shop.recorded, "steps=1").step == 1, "the folder is free for another try"


def test_a_loss_that_needs_member_logprobs_checks_every_sample_for_them(shop, tmp_path):
    last = shop.experiences[-1]
    bare = replace(last, support=replay.Support(last.support.ids, last.support.counts))
    settings = shop.with_rollouts(tmp_path / "bad.parquet", [*shop.experiences[:-1], bare])
    with pytest.raises(ReplayError, match=r"bad\.parquet.*top logprobs"):
        run(tmp_path / "run", *settings, "loss.preset=score_centering", "steps=1")


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("constant", [1, 2, 2, 2, 2]), ("linear", [1, 2, 2, 4 / 3, 2 / 3]), ("cosine", [1, 2, 2, 1.5, 0.5])],
)
def test_schedules(schedule, expected):
    config = OptimizerConfig(lr=2, warmup_steps=2, schedule=schedule)
    assert [learning_rate(config, step, 5) for step in range(5)] == pytest.approx(expected)


def test_the_schedule_reaches_the_optimiser(shop, tmp_path):
    run(tmp_path, *shop.recorded, *ONE_SGD_STEP, "optimizer.lr=4", "optimizer.warmup_steps=4")
    assert_weights_are(tmp_path, after_one_plain_step(shop.model, shop.experiences))
