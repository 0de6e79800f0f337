"""The real GRPOTrainer on a tiny MoE, against one plain call of `score` and `policy_loss`."""

import math
import os
import runpy
from dataclasses import replace
from functools import wraps
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import wandb
from accelerate import ParallelismConfig
from peft import LoraConfig
from transformers import TrainerCallback
from trl import GRPOTrainer

import replay
from replay import ReplayError, losses
from replay.samplers import SamplerConfig, build_sampler
from tests.distributed import run_ranks
from tests.integrations.offline_wandb import private_wandb, read_run  # noqa: F401 (a fixture)
from tests.integrations.trl.runs import PROMPTS, assert_same_weights, build, logged, policy, record, serve
from tests.rollout_factory import TRUNCATED
from trainers.quickstart.task import END, build_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:You are using .rollout_func")


@pytest.fixture(scope="module")
def recorded():
    return record()


def plain_steps(experiences, recipe="ppo", *, steps=1, advantages=(-0.5, 0.5) * PROMPTS, balance=0.0, rate=1.0):
    model, batch = policy(), replay.collate(experiences)
    recipe = losses.preset(recipe) if isinstance(recipe, str) else recipe
    with torch.no_grad():
        old = replay.score(model, batch).logprobs
        ref = replay.score(model, batch, routes=False, support=False).logprobs
    optimizer = torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(steps):
        scores = replay.score(model, batch, load_balancing=True, entropy_grad=True, full_logprobs=bool(recipe.kl))
        extra = {"old_logprobs": old if recipe.needs_old_logprobs else None}
        extra |= {"ref_logprobs": ref, "full_logprobs": scores.full_logprobs} if recipe.kl else {}
        tensors = scores.logprobs, batch.sampler_logprobs, torch.tensor(advantages), batch.mask
        out = replay.policy_loss(*tensors, recipe=recipe, members=scores.members, entropy=scores.entropy, **extra)
        optimizer.zero_grad()
        (out.loss + balance * scores.load_balancing_loss.mean()).backward()
        optimizer.step()
    return model.state_dict(), (scores.metrics + out.metrics).reduce()


@pytest.mark.parametrize(
    ("recipe", "config"),
    [
        ("ppo", {"router_aux_loss_coef": 0.1}),
        ("score_centering", {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}),
        (losses.preset("tis", weight={"normalize": True}, entropy_bonus=0.1), {"steps_per_generation": 2}),
    ],
    ids=["accumulated", "one_batch", "two_generations_and_a_prepass"],
)
def test_a_step_equals_the_plain_step(tmp_path, recorded, recipe, config):
    trainer = build(tmp_path, config=config, rollout_func=serve(recorded), recipe=recipe)
    trainer.train()
    weights, metrics = plain_steps(recorded, recipe, balance=config.get("router_aux_loss_coef", 0.0))
    assert_same_weights(trainer.model.state_dict(), weights)
    assert metrics["routing/replayed_share"] == metrics["routing/token_disagreement"] == 1
    assert {key: logged(tmp_path)[0][key] for key in metrics} == pytest.approx(metrics, rel=1e-3, abs=1e-5)
    assert trainer.state.log_history[0]["mismatch/k3"] == logged(tmp_path)[0]["mismatch/k3"]
    assert trainer.state.log_history[0]["entropy"] == pytest.approx(metrics["policy/entropy"], rel=1e-3)
    assert "kl" not in trainer.state.log_history[0]


def test_load_balancing_is_a_mean_over_the_sequences_that_count(tmp_path, recorded):
    """Its micro-batches hold different numbers of them, which a mean of means would weigh alike."""
    silent = [replace(recorded[0], action_mask=[False] * recorded[0].completion_length), *recorded[1:]]
    trainer = build(tmp_path, config={"router_aux_loss_coef": 0.5}, rollout_func=serve(silent))
    trainer.train()
    weights, _ = plain_steps(silent[1:], balance=0.5, advantages=((-0.5, 0.5) * PROMPTS)[1:])
    assert_same_weights(trainer.model.state_dict(), weights)


def test_the_old_pass_replays_routes_and_the_reference_pass_does_not(tmp_path, recorded):
    policy().save_pretrained(tmp_path / "model")
    config = {"num_iterations": 2, "max_steps": 2, "beta": 0.1, "learning_rate": 0.1}
    trainer = build(tmp_path, str(tmp_path / "model"), config=config, rollout_func=serve(recorded), recipe="tis")
    trainer.train()
    kl = losses.ReferenceKL(0.1, "unbiased", over="vocabulary")
    weights, _ = plain_steps(recorded, losses.preset("tis", kl=kl), steps=2, rate=0.1)
    assert_same_weights(trainer.model.state_dict(), weights)
    first, second = logged(tmp_path)[:2]
    assert abs(first["loss/anchor_k1"]) < 1e-6 < abs(second["loss/anchor_k1"])
    assert trainer.state.log_history[0]["kl"] == first["loss/reference_kl_vocabulary"] > 1e-4


def test_trls_dict_of_lists_carries_routes_supports_and_extra_fields(tmp_path, recorded):
    def rollout(prompts, trainer):
        served = serve(recorded)(prompts, trainer)
        return {
            "prompt_ids": [each.tokens[: each.prompt_length].tolist() for each in served],
            "completion_ids": [each.tokens[each.prompt_length :].tolist() for each in served],
            "logprobs": [each.logprobs.tolist() for each in served],
            "routed_experts": [each.routed_experts.numpy() for each in served],
            "support": [each.support for each in served],
            "logprob_kind": ["processed"] * len(served),
            "verdict": [each.reward for each in served],
        }

    config = {"temperature": TRUNCATED.temperature, "top_k": TRUNCATED.top_k}
    trainer = build(tmp_path, config=config, rollout_func=rollout, reward=lambda verdict, **_: verdict)
    trainer.train()
    assert_same_weights(trainer.model.state_dict(), plain_steps(recorded)[0])


def test_reward_functions_see_the_experiences(tmp_path, recorded):
    def from_environment(experiences, **_):
        return [each.reward for each in experiences]

    rewarded = [replace(each, reward=3.0 * (index < 3)) for index, each in enumerate(recorded)]
    trainer = build(tmp_path, rollout_func=serve(rewarded), reward=from_environment)
    trainer.train()
    assert_same_weights(trainer.model.state_dict(), plain_steps(recorded, advantages=(0, 0, 1.5, -1.5, 0, 0, 0, 0))[0])


@pytest.mark.filterwarnings("error::replay.ReplayWarning")
@pytest.mark.parametrize("size", [1, 4], ids=["alone", "among_others"])
def test_a_lost_sample_leaves_the_loss_and_its_groups_baseline(tmp_path, recorded, size):
    config = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 8 // size}
    fresh = [replace(each, weight_versions=[("0", 0, each.completion_length)]) for each in recorded[1:]]
    recipe = losses.preset("score_centering", reject=[losses.Stale(0)])
    trainer = build(tmp_path, config=config, rollout_func=serve([None, *fresh]), recipe=recipe)
    trainer.train()
    weights, _ = plain_steps(recorded[1:], "score_centering", advantages=(0, -0.5, 0.5, -0.5, 0.5, -0.5, 0.5))
    assert_same_weights(trainer.model.state_dict(), weights)


def test_truncated_completions_are_masked_on_request(tmp_path, recorded):
    def finish(each):
        tokens = torch.cat([each.tokens[:-1], torch.tensor([END])])
        return replace(each, tokens=tokens, support=None, sampling=replay.Sampling(1.0))

    finished = [finish(each) for each in recorded[:4]]
    config = {"mask_truncated_completions": True, "num_iterations": 2}
    trainer = build(tmp_path, config=config, rollout_func=serve(finished + recorded[4:]), recipe="tis")
    trainer.train()
    assert_same_weights(trainer.model.state_dict(), plain_steps(finished, "tis", advantages=(-0.5, 0.5) * 2)[0])


def test_the_embedded_sampler_follows_a_lora_policy_and_evaluation_is_kept_apart(tmp_path):
    model = policy()
    config = {"max_steps": 2, "top_k": 5, "temperature": 0.7, "max_completion_length": 4, "beta": 0.01}
    with build_sampler(SamplerConfig(embedded={"precision": "fp32"}), model, stop_token_ids=[END]) as sampler:
        lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
        trainer = build(tmp_path, model, config=config, sampler=sampler, peft_config=lora)
        trainer.train()
        evaluation = trainer.evaluate()
    first, second = logged(tmp_path)[:2]
    assert first["loss/reference_kl"] < 1e-9 < 1e-5 < second["loss/reference_kl"]
    assert max(second["mismatch/abs_log_ratio_max"], evaluation["eval_mismatch/abs_log_ratio_mean"]) < 1e-4
    assert second["routing/replayed_share"] == second["support/replayed_share"] == 1
    assert second["sampler/tokens"] == second["mismatch/tokens"]
    assert second["mismatch/staleness_max"] == 0
    assert logged(tmp_path)[-1]["eval/reward"] == 0.5


def test_each_of_several_evaluation_sets_reaches_the_monitor(tmp_path, recorded):
    trainer = build(tmp_path, rollout_func=serve(recorded))
    trainer.train()
    trainer.evaluate({"easy": trainer.eval_dataset, "hard": trainer.eval_dataset})
    assert [row["eval/reward"] for row in logged(tmp_path) if "eval/reward" in row] == [0.5, 0.5]


def test_the_sampler_follows_weights_that_change_without_a_step(tmp_path):
    model = policy()
    with build_sampler(SamplerConfig(embedded={"precision": "fp32"}), model, stop_token_ids=[END]) as sampler:
        trainer = build(tmp_path, model, config={"max_completion_length": 4}, sampler=sampler)
        trainer.train()
        trainer.train()
        assert trainer.state.log_history[0]["mismatch/abs_log_ratio_mean"] < 1e-4
        trainer.evaluate()
        # As load_best_model_at_end does.
        model.load_state_dict(policy().state_dict())
        assert trainer.evaluate()["eval_mismatch/abs_log_ratio_mean"] < 1e-4


@pytest.mark.slow
@pytest.mark.usefixtures("private_wandb")
def test_wandb_gets_every_step_from_both_trl_and_the_monitor(tmp_path, recorded):
    config = {"max_steps": 3, "learning_rate": 0.01, "report_to": "wandb", "eval_strategy": "steps", "eval_steps": 2}
    with wandb.init(dir=tmp_path):
        build(tmp_path, config=config, rollout_func=serve(recorded)).train()
    wandb.teardown()
    run = read_run(tmp_path)
    k3 = {row["step"]: row["mismatch/k3"] for row in logged(tmp_path) if "mismatch/k3" in row}
    assert list(k3) == [1, 2, 3]
    assert run.column("mismatch/k3") == k3
    assert {row["train/global_step"]: row["train/mismatch/k3"] for row in run.rows if "train/mismatch/k3" in row} == k3
    assert run.column("eval/reward")[2] == 0.5
    alerted = {step for step in k3 if any(f"At step {step}:" in alert.text for alert in run.alerts)}
    assert 1 in alerted
    assert run.column("views/worst_tokens").keys() == alerted | {3}


def on_each_rank(rank, folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    wrappers = []

    class Spy(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            wrappers.append(type(trainer.model_wrapped).__name__)

    config = {"gradient_accumulation_steps": 2, "ddp_backend": "gloo"}
    trainer = build(folder, config=config, rollout_func=serve(record()), recipe="grpo", callbacks=[Spy()])
    trainer.train()
    return wrappers, trainer.model.state_dict()


@pytest.mark.slow
def test_two_ranks_take_the_plain_step(tmp_path, recorded):
    weights, metrics = plain_steps(recorded, "grpo")
    for wrappers, actual in run_ranks(on_each_rank, tmp_path):
        assert wrappers == ["DistributedDataParallel"]
        assert_same_weights(actual, weights)
    assert logged(tmp_path)[0]["mismatch/k3"] == pytest.approx(metrics["mismatch/k3"], rel=1e-3)


def nothing(prompts, trainer):
    return []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Got 0 rollouts for 8 prompts"),
        ({"sampler": object()}, "either sampler or rollout_func"),
        ({"rollout_func": lambda prompts, _: [[]] * 8}, "flat list"),
        ({"rollout_func": lambda prompts, _: {"prompt_ids": [[1]] * 8}}, "'completion_ids' as a list"),
        ({"config": {"epsilon_high": 0.28}, "recipe": "ppo"}, r"epsilon_high.*PPO\(clip_high"),
        ({"recipe": losses.preset(kl={"coef": 0.1})}, "beta is 0.0"),
        ({"score_options": {"route": False}}, "not route"),
        ({"score_options": {"layout": "packed"}, "recipe": None}, "Without a recipe"),
        ({"recipe": replay.losses.preset("ppo", advantages="reward")}, "always subtracts a group's mean"),
    ],
)
def test_what_cannot_work_is_refused(tmp_path, options, message):
    with pytest.raises(ReplayError, match=message):
        build(tmp_path, **{"rollout_func": nothing} | options).train()


def test_a_sampler_is_refused_under_tensor_parallelism(tmp_path, monkeypatch):
    stock = GRPOTrainer.__init__

    @wraps(stock)
    def on_two_tensor_parallel_ranks(trainer, *args, **kwargs):
        stock(trainer, *args, **kwargs)
        trainer.accelerator = SimpleNamespace(parallelism_config=ParallelismConfig(tp_size=2))

    monkeypatch.setattr(GRPOTrainer, "__init__", on_two_tensor_parallel_ranks)
    with pytest.raises(ReplayError, match="must train on the same samples"):
        build(tmp_path, sampler=object())


def test_dr_grpo_takes_its_length_from_trl_and_warns_about_scaled_rewards(tmp_path):
    with pytest.warns(replay.ReplayWarning, match="scale_rewards='none'"):
        trainer = build(tmp_path, config={"scale_rewards": "group"}, rollout_func=nothing, recipe="dr_grpo")
    assert trainer.recipe.max_length == 9


def test_the_example_runs(tmp_path):
    policy().save_pretrained(tmp_path / "model")
    build_tokenizer().save_pretrained(tmp_path / "model")
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "trl_grpo.py"))
    example["main"](str(tmp_path / "model"), str(tmp_path), steps=1)
    step = logged(tmp_path)[0]
    assert step["routing/replayed_share"] == 1
    assert 0 < step["mismatch/k3"] < 0.01
    assert math.isfinite(step["train/grad_norm"])
