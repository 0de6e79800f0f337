"""`GRPOTrainer` changed to `ReplayGRPOTrainer`, and nothing else."""

import os
import string
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_template

import replay
from replay import ReplayError, ReplayWarning
from replay.samplers import SamplerConfig, build_sampler
from tests.distributed import run_ranks
from tests.integrations.trl.engines import routed_by_token, vllm
from tests.integrations.trl.runs import PROMPTS, assert_same_weights, build, logged, policy, record, serve
from tests.models import ON_5_17, tiny_model
from tests.rollout_factory import TRUNCATED, dense_logprobs
from tests.test_readme import snippet
from trainers.quickstart.task import END, PAD, VOCABULARY, build_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore:You are using .(rollout_func|environment_factory)")
RAGGED = ["1", "2+3", "45=", "6*7+89="]
TOP_K = {"temperature": TRUNCATED.temperature, "top_k": TRUNCATED.top_k}
REUSED = {"num_iterations": 2, "max_steps": 2, "learning_rate": 0.3}


def small_policy():
    """With 16 tokens, completions end at many lengths."""
    return policy(vocab_size=len(VOCABULARY))


def trained(folder, model, config, **options):
    config = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "max_completion_length": 5} | config
    trainer = build(folder, model, config=config, **{"prompts": RAGGED} | options)
    trainer.train()
    return trainer


def assert_replayed(row, *, support):
    """For a sampler that routes by token."""
    assert row["routing/replayed_share"] == 1
    assert row["routing/disagreement"] > 0.8
    assert row["support/replayed_share"] == support
    assert row["mismatch/tokens"] > 0 == row["mismatch/unusable_tokens"]
    assert row["mismatch/abs_log_ratio_max"] < 1e-4


def routing_by_token_in_generate(model):
    generate = model.generate

    def routed(**inputs):
        with routed_by_token(model):
            return generate(**inputs)

    model.generate = routed
    return model


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "config",
    [
        {"router_aux_loss_coef": None, "scale_rewards": "group", "pad_to_multiple_of": 4, "temperature": 0.7},
        {"loss_type": "grpo", "epsilon": 0.05, "delta": 1.1, "beta": 0.1, **REUSED},
        {"loss_type": "vespo", "vespo_k_pos": 3.0, "entropy_coef": 0.1, "mask_truncated_completions": True, **REUSED},
        slow({"loss_type": "bnpo", "top_entropy_quantile": 0.5, "cast_lm_head_to_fp32": True}),
        slow({"loss_type": "dr_grpo", "off_policy_mask_threshold": 0.0, **REUSED}),
        slow({"loss_type": "cispo", "use_adaptive_entropy": True, "entropy_target": 9.0, **REUSED}),
        slow({"loss_type": "sapo", "sapo_temperature_neg": 2.0, "steps_per_generation": 1}),
        slow({"loss_type": "luspo", "importance_sampling_level": "sequence", "gradient_checkpointing": False}),
        slow({"bf16": True}),
    ],
    ids=lambda config: config.get("loss_type", "bf16" if "bf16" in config else "dapo"),
)
@pytest.mark.parametrize("family", ["qwen3_moe", slow("qwen3")])
def test_a_step_with_nothing_to_replay_is_the_stock_trainers(tmp_path, family, config):
    """A router that has moved makes a second step on one batch differ, unless it has no choice to make."""
    settings = {"vocab_size": len(VOCABULARY), "eos_token_id": END, "pad_token_id": PAD}
    if "max_steps" in config and family == "qwen3_moe":
        settings["num_experts"] = 2  # of which a token takes both
    (model := tiny_model(family, **settings)).save_pretrained(tmp_path / "model")
    stock = trained(tmp_path, str(tmp_path / "model"), config, trainer=GRPOTrainer)
    ours = trained(tmp_path, str(tmp_path / "model"), config)
    assert (stock.model.lm_head.weight - model.lm_head.weight).abs().max() > 1e-3
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=1e-5, atol=1e-6)
    theirs = {key: value for key, value in stock.state.log_history[0].items() if "time" not in key}
    assert {key: ours.state.log_history[0][key] for key in theirs} == pytest.approx(theirs, abs=1e-5)
    assert ours.state.log_history[0]["mismatch/k3"] < (1e-3 if "bf16" in config else 1e-9)
    assert ours.state.log_history[0]["routing/replayed_share"] == (family == "qwen3_moe")


def test_trls_loss_gets_the_gradient_of_the_recorded_routes_and_supports(tmp_path):
    recorded, model = record(), policy()
    batch, advantages = replay.collate(recorded), torch.tensor((-0.5, 0.5) * PROMPTS)
    (-(dense_logprobs(model, batch) * advantages[:, None]).sum() / batch.mask.sum()).backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    trainer = build(tmp_path, config={"epsilon_high": 0.28, **TOP_K}, rollout_func=serve(recorded))
    trainer.train()
    assert trainer.recipe is None
    assert_same_weights(trainer.model.state_dict(), model.state_dict())


@pytest.mark.parametrize("has_logprobs", [slow(True), False])
def test_a_stock_rollout_func_with_trls_loss_is_the_stock_trainers(tmp_path, has_logprobs):
    recorded = record()

    def rollout(prompts, trainer):
        served = serve(recorded)(prompts, trainer)
        return {
            "prompt_ids": [each.tokens[: each.prompt_length].tolist() for each in served],
            "completion_ids": [each.tokens[each.prompt_length :].tolist() for each in served],
            "logprobs": [[None, *each.logprobs[1:].tolist()] for each in served] if has_logprobs else None,
            "env_mask": [[int(index != 1) for index in range(each.completion_length)] for each in served],
        }

    options = {"config": {"loss_type": "grpo"}, "rollout_func": rollout}
    (stock := build(tmp_path, trainer=GRPOTrainer, **options)).train()
    with pytest.warns(ReplayWarning, match="no routes"):
        (ours := build(tmp_path, **options)).train()
    assert_same_weights(ours.model.state_dict(), stock.model.state_dict())


@pytest.mark.parametrize("recipe", [None, slow("tis")])
def test_stock_generation_is_replayed_in_every_pass_but_the_references(tmp_path, recipe):
    model = routing_by_token_in_generate(small_policy())
    lora = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"])
    trainer = trained(tmp_path, model, {"beta": 0.1, **TOP_K, **REUSED}, recipe=recipe, peft_config=lora)
    for row in logged(tmp_path)[:2]:
        assert_replayed(row, support=1)
    assert trainer.state.log_history[0]["kl"] > 1e-4  # the adapter is still zero, so only the routes differ
    assert trainer.evaluate()["eval_mismatch/abs_log_ratio_mean"] < 1e-4
    assert (tmp_path / "tokens.json").exists()


def test_each_replay_can_be_turned_off(tmp_path):
    model = routing_by_token_in_generate(small_policy())
    trained(tmp_path, model, TOP_K, score_options={"routes": False, "support": False})
    row = logged(tmp_path)[0]
    assert (row["routing/replayed_share"], row["support/replayed_share"], row["support/unmatched_share"]) == (0, 0, 1)
    assert row["mismatch/k1"] > 0.1


@pytest.mark.parametrize(
    ("config", "message"),
    [
        slow({"repetition_penalty": 0.1}, "counts padding" if ON_5_17 else "a penalty, a logit bias"),
        slow({"top_p": 0.5}, "top_k of at most 1024"),
        ({"generation_kwargs": {"num_beams": 2}}, "beam"),
    ],
)
def test_what_trls_loss_cannot_replay_trains_as_before_and_warns(tmp_path, config, message):
    config = config | {"max_completion_length": 3}
    stock = trained(tmp_path, policy(vocab_size=1100), config, trainer=GRPOTrainer)
    with pytest.warns(ReplayWarning, match=message):
        ours = trained(tmp_path, policy(vocab_size=1100), config)
    torch.testing.assert_close(ours.model.state_dict(), stock.model.state_dict(), rtol=1e-5, atol=1e-6)
    row = logged(tmp_path)[0]
    assert row["mismatch/abs_log_ratio_max"] > 0.01 or row["mismatch/tokens"] == 0


def test_a_recipe_refuses_a_generation_without_logprobs(tmp_path):
    with pytest.warns(ReplayWarning), pytest.raises(ReplayError, match="recipe=None"):
        trained(tmp_path, small_policy(), {"generation_kwargs": {"num_beams": 2}}, recipe="ppo")


@pytest.mark.parametrize(
    ("mode", "masks", "recipe"),
    [("server", True, None), slow("server", False, None), ("colocate", True, None), slow("colocate", False, "dapo")],
)
def test_vllms_routes_are_replayed(tmp_path, mode, masks, recipe):
    with vllm(model := small_policy(), mode, masks=masks) as config:
        trainer = trained(tmp_path, model, config | {"max_steps": 2} | (TOP_K if masks else {}), recipe=recipe)
    for row in logged(tmp_path)[:2]:
        assert_replayed(row, support=masks)
    if recipe is None:
        assert trainer.state.log_history[1]["sampling/sampling_logp_difference/max"] < 1e-4


@pytest.mark.slow
def test_a_server_without_routes_trains_as_before_and_warns(tmp_path):
    def weights(**options):
        with vllm(model := small_policy(), "server", routes=False) as config:
            return trained(tmp_path, model, config | TOP_K, **options).model.state_dict()

    with pytest.warns(ReplayWarning, match="--enable-return-routed-experts"):
        torch.testing.assert_close(weights(), weights(trainer=GRPOTrainer), rtol=0, atol=0)
    assert logged(tmp_path)[0]["routing/replayed_share"] == 0


CALLS = [f'<tool_call>{{"name": "double", "arguments": {{"number": {number}}}}}</tool_call>' for number in range(60)]
ENDS = ["<|im_end|>", *(f"<end {number}>" for number in range(40))]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def double(number: int) -> int:
    """Doubles a number.

    Args:
        number: Any.
    """
    return 2 * number


class Doubler:
    def reset(self, **_):
        return None

    def double(self, number: int) -> int:
        """Doubles a number.

        Args:
            number: Any.
        """
        return 2 * number


def agent():
    """A random model calls tools often, because so many of its tokens are whole calls."""
    texts = [*string.printable[:97], "<pad>", "<|im_start|>", "assistant", "user", "tool", *ENDS, *CALLS]
    ids = {text: number for number, text in enumerate(texts)}
    words = Tokenizer(models.WordLevel(ids, unk_token="<pad>"))
    words.pre_tokenizer = pre_tokenizers.Split(Regex(r"<\|im_\w+\|>|assistant|user|tool|[\s\S]"), "isolated")
    words.decoder = decoders.Fuse()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token=ENDS[0], pad_token="<pad>")
    tokenizer.chat_template, tokenizer.response_template = TEMPLATE, qwen3_template
    model = tiny_model(vocab_size=len(texts), pad_token_id=ids["<pad>"])
    model.generation_config.eos_token_id = [ids[end] for end in ENDS]
    prompts = [[{"role": "user", "content": text}] for text in RAGGED]
    return model, {"tokenizer": tokenizer, "prompts": prompts}


@pytest.mark.parametrize(
    ("source", "recipe"),
    [
        ("generate", None),
        slow("server", None),
        slow("colocate", "ppo"),
        slow("environment", None),
        slow("sampler", None),
    ],
)
def test_every_turn_of_the_tool_loop_is_replayed(tmp_path, source, recipe):
    (model, options), config = agent(), {"max_completion_length": 50, "top_k": 100}
    options |= {"environment_factory": Doubler} if source == "environment" else {"tools": [double]}
    with ExitStack() as stack:
        if source in ("server", "colocate"):
            config |= stack.enter_context(vllm(model, source))
        elif source == "sampler":
            exact, ends = SamplerConfig(embedded={"precision": "fp32"}), model.generation_config.eos_token_id
            options["sampler"] = stack.enter_context(build_sampler(exact, model, stop_token_ids=ends))
        else:
            routing_by_token_in_generate(model)
        trainer = trained(tmp_path, model, config, **options, **({"recipe": recipe} if recipe else {}))
    row, theirs = logged(tmp_path)[0], trainer.state.log_history[0]
    assert trainer.recipe is None or recipe
    assert len(trainer._turns) > (1 if source == "sampler" else 2)
    assert theirs["tools/call_frequency"] > 0 == theirs["tools/failure_frequency"]
    assert row["mismatch/tokens"] == 8 * theirs["completions/mean_length"]
    assert_replayed(row | ({"routing/disagreement": 1} if source == "sampler" else {}), support=1)


@pytest.mark.slow
def test_a_tool_loop_with_nothing_to_replay_is_the_stock_trainers(tmp_path):
    def weights(**more):
        model, options = agent()
        config = {"max_completion_length": 50}
        return trained(tmp_path, model, config, tools=[double], **options, **more).model.state_dict()

    torch.testing.assert_close(weights(), weights(trainer=GRPOTrainer), rtol=1e-5, atol=1e-6)


def on_each_rank(rank, folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2", OMP_NUM_THREADS="1")
    settings = {"max_completion_length": 50, "top_k": 100, "ddp_backend": "gloo", "gradient_accumulation_steps": 1}
    for mode in ("server", "colocate"):
        model, options = agent()
        with vllm(model, mode) as config:
            trained(
                folder / mode, model, settings | config | {"vllm_tensor_parallel_size": 2}, tools=[double], **options
            )
    trained(folder / "generate", routing_by_token_in_generate(small_policy()), settings | TOP_K)


@pytest.mark.slow
def test_each_of_two_ranks_gets_its_own_samples_routes(tmp_path):
    run_ranks(on_each_rank, tmp_path)
    for source in ("server", "colocate", "generate"):
        assert_replayed(logged(tmp_path / source)[0], support=1)


def test_the_readme_script_learns_and_logs_the_metrics(tmp_path):
    small_policy().save_pretrained(tmp_path / "model")
    build_tokenizer().save_pretrained(tmp_path / "model")
    settings = {"max_steps": 16, "learning_rate": 0.02, "max_completion_length": 3, "logging_steps": 1}
    names = {
        "model": str(tmp_path / "model"),
        "reward": lambda completions, **_: [completion.count("7") / 3 for completion in completions],
        "config": GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, per_device_train_batch_size=32, **settings),
        "dataset": Dataset.from_dict({"prompt": RAGGED * 4}),
    }
    with patch.object(GRPOTrainer, "_save_checkpoint"):
        exec(snippet("ReplayGRPOTrainer"), names)
    history = names["trainer"].state.log_history
    assert history[0]["reward"] < 0.2 < 0.8 < history[15]["reward"]
    assert all(row["routing/replayed_share"] == 1 and row["mismatch/k3"] < 1e-9 for row in history[:16])
    assert logged(tmp_path)[15]["reward/mean"] == history[15]["reward"]
