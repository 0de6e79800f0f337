"""Ranks that divide a pack give the scores, gradients and metrics of one process."""

import pickle
import warnings
from dataclasses import dataclass, field, fields, replace
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedConfig
from transformers.distributed import DistributedConfig

import replay
from replay.logprobs import sources
from replay.losses import PRESETS, preset
from replay.metrics import Metrics
from replay.scoring.split import why_not_split
from replay.step import MicroBatch, UpdateRule
from tests.distributed import HAS_EXPERT_GROUPS, run_ranks
from tests.families import catalog
from tests.families import test_score as families
from tests.models import tiny_model
from tests.rollout_factory import dense_logprobs, gradients, sample_experiences
from tests.scoring import test_rope
from tests.scoring.test_kernels import stand_in_for_flash_attention

EXACT = {"atol": 1e-6, "rtol": 0}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}


def qwen(**settings):
    return tiny_model("qwen3_moe", num_hidden_layers=2, **HEADS | settings).train()


def lora():
    torch.manual_seed(0)
    return get_peft_model(qwen(), LoraConfig(r=4, target_modules=["v_proj", "o_proj"], init_lora_weights=False))


def checkpointed(model, reentrant=False):
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def sharded(model, **options):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=init_device_mesh("cpu", (dist.get_world_size(),)), **options)
    return model


def with_flash(model):
    return stand_in_for_flash_attention(pytest.MonkeyPatch())(model)


@dataclass(frozen=True)
class Case:
    """A sequence group has `size` ranks, if there are so many. `wrap` applies on the ranks alone.

    "experts" loads the model with transformers' expert parallelism.
    """

    size: int = 2
    recipe: object = field(default_factory=preset)
    build: object = qwen
    wrap: object = DistributedDataParallel
    options: dict = field(default_factory=dict)
    rule: dict = field(default_factory=dict)
    data: str = "supports"


EVERY_TERM = preset("gspo", entropy_bonus=0.05, kl={"coef": 0.1})
NORMALISED = preset("tis", weight={"level": "sequence", "normalize": True})
CASES = {
    "fsdp, checkpointed, every term": Case(
        2, EVERY_TERM, wrap=lambda model: sharded(checkpointed(model)), rule={"load_balancing": 0.3}, data="mixed"
    ),
    "more ranks than key heads, centering": Case(
        4, preset("score_centering"), partial(qwen, num_key_value_heads=1), options={"layout": "packed"}
    ),
    "lora, a pre-pass, the trainer's routes": Case(
        2, NORMALISED, lora, options={"routes": False}, rule={"keeps_trainer_routes": True}
    ),
    "flash, sinks, a window": Case(4, build=partial(tiny_model, "gpt_oss", sliding_window=4, **HEADS), wrap="flash"),
}
SLOW_CASES = {
    **{name: Case(2, recipe, options={"routes": not recipe.needs_route_drift}) for name, recipe in PRESETS.items()},
    "experts": Case(2, EVERY_TERM, wrap="experts", rule={"load_balancing": 0.3}, data="mixed"),
    "reentrant": Case(4, wrap=lambda model: sharded(checkpointed(model, True)), rule={"load_balancing": 0.3}),
    "rebuilt support": Case(4, options={"rebuild_support": True}, data="no supports"),
    "three key heads on two ranks": Case(
        2, build=partial(qwen, num_attention_heads=6, num_key_value_heads=3, head_dim=8)
    ),
    "own head": Case(4, build=lambda: with_dora(qwen())),
}


def with_dora(model):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(r=2, target_modules=["lm_head", "q_proj"], use_dora=True))


def micro_batches(model, kind):
    """Two for each of two data ranks. The last is a filler, and the one before scores a single token."""
    samples = sample_experiences(model, lengths=(4, 7))
    samples = [replace(each, routed_experts=(each.routed_experts + 1) % 8) for each in samples]  # foreign routes
    if kind == "no supports":
        samples = [replace(each, support=None) for each in samples]
    if kind == "mixed":
        top = replay.Support(samples[1].support.ids, samples[1].support.counts, samples[1].support.logprobs, False)
        samples[0] = replace(samples[0], support=None, sampling=replay.Sampling(0.7, frequency_penalty=0.4))
        samples[1] = replace(samples[1], support=top, sampling=replay.Sampling(0.8))
        samples[4] = replace(samples[4], routed_experts=None)
    samples[3] = replace(samples[3], action_mask=torch.arange(samples[3].completion_length) != 1)
    samples[5] = replace(samples[5], action_mask=torch.arange(samples[5].completion_length) == 2)
    filler = replay.Experience(tokens=[0, 0], prompt_length=1, logprobs=[0.0], action_mask=[False])
    return [replay.collate(part) for part in (samples[:3], samples[3:5], samples[5:], [filler])]


def update(model, case, batches, sequence=None, data=None):
    """One update's gradients and metrics, and its scores."""
    rule = UpdateRule(case.recipe, case.options | {"sequence_group": sequence}, data_group=data, **case.rule)
    micros = [MicroBatch(each, torch.arange(len(each)).cos(), is_filler=not each.mask.any()) for each in batches]
    for micro in micros:
        micro.staleness = torch.arange(len(micro.batch)) + 1
        micro.ref_logprobs = rule.reference_logprobs(model, micro.batch) if case.recipe.needs_ref_logprobs else None
        micro.batch, micro.old_logprobs = rule.old_policy(model, micro.batch, weights_will_move=True)
    denominators = rule.denominators(model, micros, replay.totals([each.mask for each in batches], group=data))
    metrics, scores = Metrics(), []
    for micro in micros:
        out = rule.loss(model, micro, denominators)
        out.loss.backward()
        metrics += out.metrics
        scores.append(out.scores)
    grads = {name.removeprefix("module."): p.grad for name, p in model.named_parameters() if p.requires_grad}
    grads = {name: grad.full_tensor() if isinstance(grad, DTensor) else grad for name, grad in grads.items()}
    reduced = metrics.reduce(data)
    # Only one rank reads the scores' fields, which must not be a collective.
    is_reader = not dist.is_initialized() or dist.get_rank() == 1
    return grads, dict(reduced), reduced.tables, [tensors_of(each) for each in scores] if is_reader else None


def tensors_of(scores):
    names = ("logprobs", "entropy", "load_balancing_loss", "routes", "route_disagreement")
    found = {name: getattr(scores, name) for name in names}
    found |= (
        {f"members.{each.name}": getattr(scores.members, each.name) for each in fields(scores.members)}
        if scores.members
        else {}
    )
    return {
        name: (each.detach(), each.requires_grad) if torch.is_tensor(each) else each for name, each in found.items()
    }


def run_cases(rank, pickled, folder=None):
    """The batches come as bytes, since each tensor would take a file descriptor."""
    results, batches, world = {}, pickle.loads(pickled), dist.get_world_size()
    groups = {size: init_device_mesh("cpu", (world // size, size)).get_all_groups() for size in sorted({2, world})}
    for name in batches:
        case = (CASES | SLOW_CASES)[name]
        if case.wrap == "experts":
            layout = DistributedConfig(fsdp_size=world, ep_size=2)
            model = checkpointed(AutoModelForCausalLM.from_pretrained(folder, distributed_config=layout).train())
        elif case.wrap == "flash":
            model = DistributedDataParallel(with_flash(case.build()))
        else:
            model = case.wrap(case.build())
        data, sequence = groups[min(case.size, world)]
        own = batches[name] if data.size() == 1 else batches[name][2 * data.rank() :][:2]
        results[name] = update(model, case, own, sequence, data)
    return results


def assert_equals_one_process(ranks, case, batches):
    grads, metrics, tables, scores = update(case.build(), case, batches)
    largest = max(float(grad.abs().max()) for grad in grads.values())
    assert largest > 0
    for rank in ranks:
        torch.testing.assert_close(rank[0], grads, atol=min(1e-6, 1e-4 * largest), rtol=0)
        assert rank[1] == pytest.approx(metrics, abs=1e-6, rel=1e-5)
        assert rank[2] == tables
    torch.testing.assert_close(ranks[1][3], scores[: len(ranks[1][3])], atol=5e-6, rtol=0)


def data_for(cases):
    return {name: micro_batches(case.build(), case.data) for name, case in cases.items()}


def mixing(model):
    """Each token takes a little of the one before it in its sequence, as a short convolution would."""

    def mix(_, args, kwargs):
        starts = (kwargs["position_ids"] == 0)[..., None]
        return (args[0] + F.pad(args[0], (0, 0, 1, -1)).masked_fill(starts, 0), *args[1:]), kwargs

    model.model.layers[0].register_forward_pre_hook(mix, with_kwargs=True)
    return model


def refusals(rank, batch, group):
    def refusal(model, batch=batch, call=replay.score, **options):
        try:
            call(model, batch, **{"sequence_group": group} | options)
        except replay.ReplayError as error:
            return str(error)

    model, eager, first = qwen(), qwen(), batch.experiences[0]
    eager.set_attn_implementation("eager")
    embedded = replace(first, prompt_embeds=torch.zeros(first.prompt_length, 32))
    return {
        "different batches or options": refusal(model, batch[: 1 + rank % 2]),
        "given different": refusal(model, load_balancing=rank == 1),
        'cannot take layout="padded"': refusal(model, layout="padded"),
        "Sample 0: It has media": refusal(model, [embedded], replay.scoring.check),
        "not a list": refusal(model, sequence_group=[0, 1]),
        "Also pass data_group": refusal(model, call=lambda *_, **options: UpdateRule(preset(), options)),
        "its tokens meet outside attention": refusal(with_flash(mixing(qwen()))),
        "eager attention": refusal(eager),
        "compiled": refusal(torch.compile(model)),
        "3 attention heads cannot be divided": refusal(qwen(num_attention_heads=3, num_key_value_heads=3, head_dim=8)),
    }


def hinted(batch, group):
    """With tiles this small, the head forms its gradient in the forward pass, and warns if the hint was wrong."""
    model, weights = qwen(), torch.randn(batch.mask.shape, generator=torch.Generator().manual_seed(0))
    calls = []

    def loss(logprobs):
        calls.append(logprobs)
        return (weights * logprobs.exp()).sum()

    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(action="error", category=replay.ReplayWarning):
        patch.setattr(sources, "CPU_TILE", 32)
        loss(replay.score(model, batch, support=False, loss_hint=loss, sequence_group=group).logprobs).backward()
    return len(calls), model.lm_head.weight.grad


def slots_computed(batch, group):
    model, seen = qwen(), []
    model.model.layers[0].mlp.register_forward_pre_hook(lambda _, args: seen.append(args[0].shape[1]))
    replay.score(model, batch, sequence_group=group)
    return seen[-1]


def every_check(rank, pickled):
    batch, world = next(iter(pickle.loads(pickled).values()))[0], dist.group.WORLD
    results = {"refusals": refusals(rank, batch, world), "hinted": hinted(batch, world)}
    return results | {"slots": slots_computed(batch, world)} | run_cases(rank, pickled)


@pytest.fixture(scope="module")
def batches():
    return data_for(CASES)


@pytest.fixture(scope="module", params=[2, pytest.param(4, marks=pytest.mark.slow)])
def ranks(batches, request):
    return run_ranks(every_check, pickle.dumps(batches), world_size=request.param)


@pytest.mark.filterwarnings("ignore::replay.errors.ReplayWarning")
@pytest.mark.parametrize("name", CASES)
def test_an_update_equals_one_process(ranks, batches, name):
    assert_equals_one_process([rank[name] for rank in ranks], CASES[name], batches[name])


def test_each_rank_computes_its_part_of_the_shared_pack(ranks, batches):
    whole = slots_computed(next(iter(batches.values()))[0], None)
    assert {rank["slots"] for rank in ranks} == {-(-whole // len(ranks)) + 1}


def test_a_loss_hint_holds_for_a_ranks_own_rows(ranks, batches):
    assert all(rank["hinted"][0] > 1 for rank in ranks)
    average = sum(rank["hinted"][1] for rank in ranks) / len(ranks)
    torch.testing.assert_close(average, hinted(next(iter(batches.values()))[0], None)[1], **EXACT)


def test_every_rank_refuses_what_cannot_be_divided(ranks):
    for rank in ranks:
        for expected, message in rank["refusals"].items():
            assert expected in (message or "no error")


@pytest.mark.skipif(not hasattr(PreTrainedConfig, "per_layer_config"), reason="needs a newer transformers")
def test_every_layers_heads_must_divide():
    config = AutoConfig.for_model(
        "mixtral", num_attention_heads=8, head_dim=8, per_layer_config={1: {"num_attention_heads": 4}}
    )
    assert why_not_split(config, 4) is None and "its 4 attention heads" in why_not_split(config, 8)


def test_a_config_tells_before_loading():
    assert why_not_split(AutoConfig.for_model("qwen3_moe"), 8) is None
    assert "linear_attention layers" in why_not_split(AutoConfig.for_model("qwen3_5_moe"), 2)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::replay.errors.ReplayWarning")
def test_every_preset_and_set_up_equals_one_process(tmp_path):
    qwen().save_pretrained(tmp_path)
    batches = data_for({name: case for name, case in SLOW_CASES.items() if HAS_EXPERT_GROUPS or case.wrap != "experts"})
    ranks = run_ranks(run_cases, pickle.dumps(batches), tmp_path)
    for name in batches:
        print(name)
        assert_equals_one_process([rank[name] for rank in ranks], SLOW_CASES[name], batches[name])


def against_dense(model, batch, dense):
    """The largest errors of the logprobs and of the averaged gradients, or the refusal."""
    try:
        logprobs = replay.score(model, batch, sequence_group=dist.group.WORLD).logprobs
    except replay.ReplayError as error:
        return str(error)
    actual, expected = gradients(model, logprobs), gradients(model, dense := dense())
    for grad in actual.values():
        dist.all_reduce(grad)
    errors = torch.cat([(actual[name] / 2 - expected[name]).flatten() for name in expected])
    largest = max(grad.abs().max() for grad in expected.values())
    return float((logprobs - dense).abs().max()), float(errors.abs().max() / largest)


def every_family(rank, names):
    results = {}
    for name in names:
        model = catalog.build(name)
        samples = families.experiences(model)

        def dense(model=model, samples=samples):
            rows = [families.dense_logprobs(model, each) for each in samples]
            return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)

        results[name] = against_dense(model, replay.collate(samples), dense)
    for name, build in test_rope.MODELS.items():
        model, batch = build(), replay.collate(test_rope.experiences(9, test_rope.LIMIT + 1, 30))
        results[name] = against_dense(model, batch, partial(dense_logprobs, model, batch))
    batch = replay.collate(sample_experiences(model := qwen()))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    half = fully_shard(qwen(), mesh=init_device_mesh("cpu", (2,)), mp_policy=policy)
    logprobs = replay.score(half, batch, sequence_group=dist.group.WORLD).logprobs
    logprobs.sum().backward()
    torch.testing.assert_close(logprobs, dense_logprobs(model, batch).float(), atol=0.1, rtol=0)
    return results


@pytest.mark.slow
def test_every_family_is_right_or_refused():
    results, _ = run_ranks(every_family, [name for name in sorted(catalog.FAMILIES) if name in CONFIG_MAPPING])
    refused = {name: result for name, result in results.items() if isinstance(result, str)}
    assert all("cannot run with sequence parallelism" in message for message in refused.values())
    assert not refused.keys() & {"qwen3_moe", "granitemoe", "mixtral", "deepseek_v3", "glm4_moe", *test_rope.MODELS}
    assert {name: errors for name, errors in results.items() if name not in refused and not max(errors) < 3e-5} == {}
