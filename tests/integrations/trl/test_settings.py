"""No field of `GRPOConfig` is silently ignored."""

import ast
import inspect
import textwrap
import warnings
from dataclasses import fields
from types import SimpleNamespace

import pytest
import torch
from transformers import TrainingArguments
from trl import GRPOConfig, GRPOTrainer

from replay import ReplayError, ReplayWarning, errors, losses
from replay.integrations.trl.settings import Settings
from tests.integrations.trl.runs import assert_same_weights, build, policy, record, serve

pytestmark = pytest.mark.filterwarnings("ignore:You are using .rollout_func")
FIELDS = {each.name: each for each in fields(GRPOConfig)}

# Read by code of TRL's that runs whatever the source and the loss are.
ALWAYS_TRLS = """
    model_init_kwargs trust_remote_code disable_dropout num_generations num_generations_eval shuffle_dataset
    generation_batch_size steps_per_generation num_iterations reward_weights multi_objective_aggregation scale_rewards
    mask_truncated_completions sync_ref_model ref_model_mixup_alpha ref_model_sync_steps log_completions log_multimodal
    num_completions_to_print log_unique_prompts log_completions_hub_repo cast_lm_head_to_fp32 vllm_mode vllm_model_impl
    vllm_enable_sleep_mode vllm_server_base_url vllm_server_host vllm_server_port vllm_server_timeout vllm_group_port
    vllm_gpu_memory_utilization vllm_max_model_length vllm_tensor_parallel_size
"""
# Read by the adapter in TRL's place. The other tests of this folder show their effect.
TAKEN_OVER = """
    beta use_bias_correction_kl router_aux_loss_coef
    max_completion_length temperature top_p top_k min_p repetition_penalty
"""
# With one of these, the rest of the fields either take effect as in TRL, or must be spoken of.
MODES = {
    "recipe": ({"has_recipe": True}, ("_compute_loss", "_get_per_token_logps_and_entropies")),
    "sampler": ({"has_sampler": True}, ("_generate_single_turn",)),
    "rollout_func": ({"has_rollout_func": True}, ("_generate_single_turn", "_tokenize_prompts")),
}


def is_spoken_of(name, **mode):
    config = SimpleNamespace(__dataclass_fields__=FIELDS, **{name: "changed"})
    errors._already_warned.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            Settings(config).check(**dict.fromkeys(inspect.getfullargspec(Settings.check).kwonlyargs, False) | mode)
        except ReplayError as error:
            return name in str(error)
    return any(name in str(each.message) for each in caught)


def read_by(method):
    """The fields that a method of TRL's reads, as `self.name` or `self.args.name`."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(getattr(GRPOTrainer, method))))
    found = [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    return {node.attr for node in found if ast.unparse(node.value) in ("self", "self.args")} & FIELDS.keys()


def test_every_field_is_read_refused_or_warned_of():
    """A field that a later TRL adds fails here until someone has looked at it."""
    of_the_loop = {each.name for each in fields(TrainingArguments)}
    spoken_of = {name for name in FIELDS for mode, _ in MODES.values() if is_spoken_of(name, **mode)}
    assert FIELDS.keys() - of_the_loop - spoken_of == {*ALWAYS_TRLS.split(), *TAKEN_OVER.split()}
    assert [name for name in FIELDS if is_spoken_of(name, has_tools=True)] == []


@pytest.mark.parametrize("mode", MODES)
def test_whatever_the_replaced_methods_read_is_spoken_of(mode):
    arguments, replaced = MODES[mode]
    # These describe the run rather than the replaced step. A rollout function may use TRL's vLLM.
    elsewhere = {"use_vllm", "steps_per_generation", "bf16", "fp16", "cast_lm_head_to_fp32", "pad_to_multiple_of"}
    elsewhere |= {"gradient_checkpointing_kwargs", *TAKEN_OVER.split()}
    read = {name for method in replaced for name in read_by(method)} - elsewhere
    assert len(read) >= 3
    assert [name for name in read if not is_spoken_of(name, **arguments)] == []


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"vespo_k_pos": 3.0}, {}, "vespo_k_pos has no effect on the loss"),
        ({"cache_implementation": "static"}, {}, "unless rollout_func reads it"),
        ({"vllm_importance_sampling_mode": "token_mask"}, {}, "without use_vllm"),
        ({"use_bias_correction_kl": False}, {"recipe": losses.preset(kl={"coef": 0.0})}, "a kl of its own"),
    ],
)
def test_the_trainer_warns_of_a_setting_without_effect(tmp_path, config, options, message):
    with pytest.warns(ReplayWarning, match=message):
        build(tmp_path, config=config, rollout_func=serve([]), **options)


@pytest.mark.filterwarnings("error::replay.ReplayWarning")
def test_which_loss_runs(tmp_path):
    source = {"rollout_func": serve([])}
    assert build(tmp_path).recipe is None
    assert build(tmp_path, recipe="ppo").recipe == build(tmp_path, **source).recipe == losses.preset(max_length=9)
    assert build(tmp_path, config={"loss_type": "sapo"}, **source).recipe is None
    assert build(tmp_path, recipe=None, **source).recipe is None


@pytest.mark.slow
def test_a_recipe_runs_on_trls_fp32_head(tmp_path):
    weights = []
    for cast in (False, True):
        trainer = build(tmp_path, policy(), config={"cast_lm_head_to_fp32": cast}, rollout_func=serve(record()))
        trainer.train()
        weights.append(trainer.model.state_dict())
    assert_same_weights(*weights)
    assert trainer.model.lm_head.weight.dtype == torch.float32
