"""The plugin in verl's real worker, against `reference`."""

import re
import shlex
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, get_peft_model
from verl.utils import tensordict_utils

import replay
from replay import ReplayError
from replay.integrations.verl import register_recipe
from replay.integrations.verl.batches import as_experiences
from replay.losses import preset
from tests.distributed import run_ranks
from tests.families.catalog import build
from tests.integrations.verl import workers
from tests.integrations.verl.reference import (
    TEMPERATURE,
    draw_samples,
    filler,
    policy,
    ppo_gradients,
    response_logprobs,
)
from tests.integrations.verl.workers import build_worker, logprobs, step, update, weights
from tests.models import tiny_model

ROOT = Path(__file__).parents[3]
DYNAMIC = "actor.use_dynamic_bsz=True actor.ppo_max_token_len_per_gpu=24"
BUCKETS = "actor.fsdp_config.pad_to_length=True +actor.fsdp_config.pad_to_length_bucket=16"
ULYSSES = "actor.fsdp_config.ulysses_sequence_parallel_size=2 +model.override_config.attn_implementation=ulysses"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    policy().save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def exact():
    return policy(torch.float64)


@pytest.fixture(scope="module")
def samples(exact):
    return draw_samples(exact)


def expected_logprobs(model, samples, **options):
    return [response_logprobs(model, each, **options).detach().float() for each in samples]


def assert_same_logprobs(actual, expected, samples):
    for got, wanted, sample in zip(actual, expected, samples, strict=True):
        torch.testing.assert_close(got * sample.mask, wanted * sample.mask, rtol=0, atol=2e-5)


def assert_same_gradients(actual, expected):
    assert max(gradient.abs().max() for gradient in expected.values()) > 0.01
    for name, gradient in actual.items():
        wanted = expected.get(name, torch.zeros_like(gradient)).float()
        torch.testing.assert_close(
            gradient, wanted, rtol=1e-4, atol=5e-6, msg=lambda text, name=name: f"{name}: {text}"
        )


def near(values):
    """Stands for an old policy a few updates back."""
    return [each + 0.15 * torch.arange(len(each)).sin() for each in values]


def k3(logprobs, samples):
    gaps = [(got - each.sampler_logprobs)[each.mask.bool()] for got, each in zip(logprobs, samples, strict=True)]
    return float((torch.cat(gaps).expm1() - torch.cat(gaps)).mean())


@pytest.mark.parametrize(
    ("settings", "older_trainer"),
    [
        ("", False),
        ("", True),
        ("model.use_remove_padding=False", False),
        ("model.use_remove_padding=False model.enable_gradient_checkpointing=False", True),
        (f"{DYNAMIC} {BUCKETS}", False),
        ("actor.strategy=fsdp +actor.fsdp_config.router_replay.mode=R3", False),
    ],
    ids=["packed", "packed_older_trainer", "padded", "padded_older_trainer", "dynamic_in_buckets", "fsdp1"],
)
def test_logprobs_gradients_and_metrics_are_the_references(folder, exact, samples, settings, older_trainer):
    samples = [*samples[:3], filler(samples[0]), *samples[3:], filler(samples[0])]
    worker, expected = build_worker(folder, settings), expected_logprobs(exact, samples)
    assert_same_logprobs(logprobs(worker.compute_log_prob, samples, older_trainer=older_trainer), expected, samples)
    gradients, metrics = step(worker, samples, near(expected), older_trainer=older_trainer)
    assert_same_gradients(gradients, ppo_gradients(exact, samples, near(expected)))
    assert gradients["model.layers.0.mlp.gate.weight"].abs().max() > 1e-3
    assert metrics["mismatch/k3"] == pytest.approx(k3(near(expected), samples), rel=1e-4)
    assert metrics["mismatch/tokens"] == sum(each.mask.sum() for each in samples)
    assert metrics["routing/replayed_share"] == 1
    assert metrics["routing/disagreement"] > 0.8
    assert "weight/mean" not in metrics


def test_the_readme_overrides_switch_it_on(folder, exact, samples):
    (snippet,) = re.findall(r"(?s)```bash\n([^`]*external_lib[^`]*)```", (ROOT / "README.md").read_text())
    assert len(snippet.splitlines()) <= 5
    command = shlex.split(snippet.replace("\\\n", " "), comments=True)
    assert command[:3] == ["python", "-m", "verl.trainer.main_ppo"]
    worker = build_worker(folder, verbatim=[each for each in command[3:] if each != "$@"])
    assert worker.config.rollout.enable_rollout_routing_replay
    assert_same_logprobs(logprobs(worker.compute_log_prob, samples), expected_logprobs(exact, samples), samples)


def test_with_one_expert_a_token_expert_zero_is_a_real_route(tmp_path):
    settings = {"num_experts_per_tok": 1, "norm_topk_prob": False}
    policy(**settings).save_pretrained(tmp_path)
    exact = policy(torch.float64, **settings)
    samples = draw_samples(exact, top_k=1)
    samples[0].routes[1:4] = 0
    actual = logprobs(build_worker(tmp_path).compute_log_prob, samples)
    assert_same_logprobs(actual, expected_logprobs(exact, samples), samples)


def test_the_reference_model_keeps_its_own_routes_and_so_does_a_disabled_actor(folder, exact, samples):
    own = expected_logprobs(exact, samples, forced=False)
    assert max((a - b).abs().max() for a, b in zip(own, expected_logprobs(exact, samples), strict=True)) > 0.1
    reference = build_worker(folder, "ref.fsdp_config.model_dtype=fp32", role="ref")
    assert_same_logprobs(logprobs(reference.compute_ref_log_prob, samples), own, samples)
    disabled = build_worker(folder, "+actor.fsdp_config.router_replay.mode=disabled")
    assert_same_logprobs(logprobs(disabled.compute_log_prob, samples, without=["routed_experts"]), own, samples)
    assert update(disabled, samples, own)["mismatch/k3"] == pytest.approx(k3(own, samples), rel=1e-4)


def test_lora_learns_under_the_routes_and_its_reference_does_not_take_them(folder, exact, samples):
    worker = build_worker(folder, "model.lora_rank=4 model.target_modules=[q_proj,v_proj]")
    update(worker, samples, expected_logprobs(exact, samples))  # so that neither half of an adapter is zero
    lora = LoraConfig(task_type="CAUSAL_LM", r=4, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    adapted = get_peft_model(policy(torch.float64), lora).double()
    adapted.load_state_dict(weights(worker))
    own = logprobs(worker.compute_log_prob, samples, no_lora_adapter=True)
    assert_same_logprobs(own, expected_logprobs(exact, samples, forced=False), samples)
    expected = expected_logprobs(adapted, samples)
    assert_same_logprobs(logprobs(worker.compute_log_prob, samples), expected, samples)
    assert_same_gradients(step(worker, samples, expected)[0], ppo_gradients(adapted, samples, expected))


def test_in_bypass_mode_the_mismatch_is_the_training_passs(folder, exact, samples):
    metrics = update(build_worker(folder), samples, [each.sampler_logprobs for each in samples])
    assert metrics["mismatch/k3"] == pytest.approx(k3(expected_logprobs(exact, samples), samples), rel=1e-3)


def test_verls_default_bf16_stays_near_the_reference(folder, exact, samples):
    worker = build_worker(folder, "+actor.fsdp_config.mixed_precision.param_dtype=bf16")
    expected, own = expected_logprobs(exact, samples), expected_logprobs(exact, samples, forced=False)
    error = (torch.cat(logprobs(worker.compute_log_prob, samples)) - torch.cat(expected)).abs().mean()
    assert 1e-4 < error < 0.1 * (torch.cat(own) - torch.cat(expected)).abs().mean()
    gradients, wanted = step(worker, samples, expected)[0], ppo_gradients(exact, samples, expected)
    assert all((gradients[name] - value).norm() < 0.1 * value.norm() for name, value in wanted.items())


def test_a_dense_model_needs_no_routes(tmp_path, samples):
    (model := tiny_model("qwen3")).save_pretrained(tmp_path)
    expected = expected_logprobs(model, samples)
    worker = build_worker(tmp_path)
    with pytest.raises(ReplayError, match="no router was found"):
        logprobs(worker.compute_log_prob, samples)
    gradients, metrics = step(worker, samples, expected, without=["routed_experts"])
    assert_same_gradients(gradients, ppo_gradients(model, samples, expected))
    assert metrics["mismatch/k3"] == pytest.approx(k3(expected, samples), rel=1e-4)


register_recipe("wide_clip", preset("grpo", objective={"clip_high": 0.5, "dual_clip": 3.0}))


@pytest.mark.parametrize("name", ["replay_dapo", "replay_tis", "wide_clip"])
def test_recipes_are_policy_losses(folder, exact, samples, name):
    old, sampler = near(expected_logprobs(exact, samples)), [each.sampler_logprobs for each in samples]
    truncated = [(a - b).exp().clamp(max=2) for a, b in zip(old, sampler, strict=True)]
    anchors, options = {
        "replay_dapo": (sampler, {"high": 0.28, "dual": 10.0}),
        "replay_tis": (old, {"dual": 1e9, "weights": truncated}),
        "wide_clip": (sampler, {"high": 0.5, "by_sequence": True}),
    }[name]
    gradients, metrics = step(build_worker(folder, f"actor.policy_loss.loss_mode={name}"), samples, old)
    assert_same_gradients(gradients, ppo_gradients(exact, samples, anchors, **options))
    assert metrics["loss/total"] == pytest.approx(metrics["actor/pg_loss"], rel=1e-4)


def test_verls_entropy_and_kl_terms_add_to_a_recipe_as_to_its_own_loss(folder, samples):
    sampler, terms = [each.sampler_logprobs for each in samples], "actor.entropy_coeff=0.3 actor.use_kl_loss=True"
    terms += " actor.kl_loss_coef=0.5"
    batch = {"ref_log_prob": near(sampler), "entropy": True}
    own = step(
        build_worker(folder, f"{terms} actor.clip_ratio_high=0.28 actor.clip_ratio_c=10.0"), samples, sampler, **batch
    )
    ours = step(build_worker(folder, f"{terms} actor.policy_loss.loss_mode=replay_dapo"), samples, sampler, **batch)
    assert_same_gradients(ours[0], own[0])
    assert ours[1]["loss/total"] == pytest.approx(own[1]["actor/pg_loss"], rel=1e-4)
    assert ours[1]["loss"] != pytest.approx(ours[1]["loss/total"], rel=0.1)


@pytest.mark.parametrize("older_trainer", [False, True])
def test_a_steps_rollouts_are_saved_for_the_doctor(folder, exact, samples, tmp_path, monkeypatch, older_trainer):
    monkeypatch.setenv("REPLAY_SAVE_ROLLOUTS", str(tmp_path))
    if older_trainer:
        monkeypatch.setenv("REPLAY_SAVE_STEP", "2")
    expected = expected_logprobs(exact, samples)
    samples = [replace(each, sampler_logprobs=values) for each, values in zip(samples, expected, strict=True)]
    sent, worker = [*samples[:7], filler(samples[0])], build_worker(folder, "actor.optim.lr=0.0")
    for _ in range(3):
        update(
            worker,
            sent,
            near(each.sampler_logprobs for each in sent),
            mini_batches=2,
            epochs=2,
            older_trainer=older_trainer,
        )
    (saved,) = tmp_path.iterdir()
    assert saved.name == ("step_2" if older_trainer else "step_1")
    loaded = replay.load(saved)
    for experience, sample in zip(loaded, samples[:7], strict=True):
        assert experience.tokens.tolist() == sample.tokens.tolist()
        assert experience.routed_experts.tolist() == sample.routes.tolist()
        assert experience.action_mask.tolist() == sample.mask.tolist()
        assert (experience.reward, experience.group) == (sample.advantage, sample.uid)
        assert experience.sampling.temperature == TEMPERATURE
        assert experience.info["trainer_logprobs"][0] == sample.sampler_logprobs[0]
    batch = replay.collate(loaded)
    torch.testing.assert_close(replay.score(policy(), batch).logprobs, batch.sampler_logprobs, rtol=0, atol=2e-5)


def test_saved_rollouts_keep_their_images(samples):
    batch = workers.as_batch(samples[:2], old_log_probs=[each.sampler_logprobs for each in samples[:2]])
    pixels = torch.rand(4, 3)
    media = [{"pixel_values": pixels, "images_seqlens": torch.tensor([4])}, {}]
    tensordict_utils.assign_non_tensor_stack(batch, "multi_modal_inputs", media)
    with_image, without = as_experiences(batch)
    torch.testing.assert_close(with_image.multi_modal_inputs, {"pixel_values": pixels})
    assert without.multi_modal_inputs is None


@pytest.mark.parametrize(
    ("settings", "batch", "message"),
    [
        ("", {"without": ["routed_experts"]}, "enable_rollout_routing_replay=True"),
        ("+actor.fsdp_config.router_replay.mode=R2", {}, "takes mode=R3"),
        ("actor.policy_loss.loss_mode=replay_ppo", {"without": ["rollout_log_probs"]}, "calculate_log_probs=True"),
        ("actor.policy_loss.loss_mode=replay_ppo", {"rollout_is_weights": True}, "count the mismatch twice"),
        ("actor.policy_loss.loss_mode=replay_ppo actor.clip_ratio_high=0.28", {}, r"PPO\(clip_high"),
        ("actor.policy_loss.loss_mode=replay_ppo actor.loss_agg_mode=token-sum", {}, "aggregates by token-mean"),
        ("actor.policy_loss.loss_mode=replay_dr_grpo", {}, "loss_scale_factor"),
        ("actor.policy_loss.loss_mode=replay_tis", {}, "bypass mode"),
    ],
)
def test_what_cannot_work_is_refused(folder, samples, settings, batch, message):
    sampler = [each.sampler_logprobs for each in samples]
    batch = {key: sampler if value is True else value for key, value in batch.items()}
    with pytest.raises(ReplayError, match=message):
        update(build_worker(folder, settings), samples, sampler, **batch)


def test_routes_that_the_engine_left_at_zero_never_pass_for_real(folder, samples):
    worker, old = build_worker(folder), [each.sampler_logprobs for each in samples]
    gapped = replace(samples[0], routes=samples[0].routes * (torch.arange(8) > 1)[:, None, None])
    with pytest.warns(replay.ReplayWarning, match="Some tokens' routes are all zeros"):
        share = update(worker, [gapped, *samples[1:]], old)["routing/replayed_share"]
    assert share == pytest.approx(1 - 2 / sum(len(each.routes) for each in samples))
    with pytest.raises(ReplayError, match="captured nothing"):
        update(worker, [replace(gapped, routes=0 * gapped.routes), *samples[1:]], old)


def test_an_engine_that_would_ignore_the_plugin_is_refused(folder, monkeypatch):
    monkeypatch.setenv("VERL_ENGINE_DEVICE", "cuda")
    with pytest.raises(ReplayError, match="has no effect"):
        build_worker(folder)


def test_a_recipe_that_verl_cannot_feed_is_refused():
    with pytest.raises(ReplayError, match="neither supports nor top logprobs"):
        register_recipe("centred", preset("score_centering"))
    with pytest.raises(ReplayError, match="already has"):
        register_recipe("vanilla", preset())


TWO_RANKS = {
    "data_parallel": DYNAMIC,
    "data_parallel_recipe": "actor.policy_loss.loss_mode=replay_dapo",
    "ulysses": ULYSSES,
    "ulysses_recipe_in_buckets": f"{ULYSSES} {BUCKETS} actor.policy_loss.loss_mode=replay_dapo",
    # Last, since verl replaces the forward of the model's class for good.
    "fsdp1_fused": "actor.strategy=fsdp model.use_fused_kernels=True model.fused_kernel_options.impl_backend=torch",
}


def on_each_rank(rank, folder, vision_folder, samples, vision_samples):
    workers.use_ulysses_attention()
    results = {}
    for name, settings in TWO_RANKS.items():
        worker, own = build_worker(folder, settings), samples if "ulysses" in name else samples[4 * rank :][:4]
        scored = logprobs(worker.compute_log_prob, own)
        results[name] = scored, *step(worker, own, [each.sampler_logprobs for each in own])
    worker = build_worker(vision_folder, ULYSSES)
    old = [each.sampler_logprobs for each in vision_samples]
    results["vision"] = logprobs(worker.compute_log_prob, vision_samples), *step(worker, vision_samples, old)
    return results


@pytest.fixture(scope="module")
def two_ranks(folder, samples, tmp_path_factory):
    build("qwen3_vl_moe").save_pretrained(vision_folder := tmp_path_factory.mktemp("vision"))
    return run_ranks(on_each_rank, folder, vision_folder, samples, without_dense_layer(samples))


def without_dense_layer(samples):
    return [replace(each, routes=each.routes[:, [0, 2, 0]]) for each in samples]


@pytest.mark.parametrize("name", [*TWO_RANKS, "vision"])
def test_two_ranks_give_the_references_gradients(two_ranks, exact, samples, name):
    (scored, gradients, metrics), (scored_by_second, _, _) = (results[name] for results in two_ranks)
    model, sent = (build("qwen3_vl_moe"), without_dense_layer(samples)) if name == "vision" else (exact, samples)
    options = {"high": 0.28, "dual": 10.0} if "recipe" in name else {}
    expected = expected_logprobs(model, sent)
    assert_same_logprobs(scored + (scored_by_second or []), expected, sent)
    assert_same_gradients(gradients, ppo_gradients(model, sent, [each.sampler_logprobs for each in sent], **options))
    assert metrics["mismatch/k3"] == pytest.approx(k3(expected, sent), rel=1e-3)
    assert metrics["mismatch/tokens"] == sum(each.mask.sum() for each in samples)
    assert metrics["routing/replayed_share"] == 1
