"""The doctor's figures, and its manners towards a model and a file."""

import copy
import importlib.util
import json
import re
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import replay
from replay import ReplayError, Sampling
from replay.diagnostics import doctor
from replay.diagnostics.budget import select
from replay.diagnostics.causes.hypothesis import AS_DECLARED, Hypothesis, predict
from replay.diagnostics.causes.passes import Runner, session, table_of
from replay.models.internals import tree_flatten
from tests.diagnostics.doctor.planting import causes, changed, rollouts
from tests.distributed import run_ranks
from tests.models import DATA, tiny_model

TOP_8 = Sampling(0.8, top_k=8)


def test_each_remedy_is_what_score_gives_with_those_switches():
    model = tiny_model(dtype=torch.bfloat16)
    experiences = rollouts(tiny_model(), TOP_8, masks=True)
    before = copy.deepcopy(model.state_dict())
    diagnosis, batch = doctor(model, experiences, fp32=True), replay.collate(experiences)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

    switches = {"nothing": (False, False), "support": (False, True), "routes": (True, False), "both": (True, True)}
    assert [remedy.name for remedy in diagnosis.remedies] == [*switches, "fp32"]
    for remedy in diagnosis.remedies:
        routes, support = switches.get(remedy.name, (True, True))
        with torch.no_grad():
            scores = replay.score(
                model.float() if remedy.name == "fp32" else model, batch, routes=routes, support=support
            )
        log_ratio = (scores.logprobs - batch.sampler_logprobs).double()[batch.mask]
        assert remedy.k1.value == pytest.approx(float(-log_ratio.mean()), rel=0.02, abs=2e-4)
        assert remedy.k3.value == pytest.approx(float((log_ratio.expm1() - log_ratio).mean()), rel=0.05)
        assert remedy.k1.low < remedy.k1.value < remedy.k1.high


@pytest.mark.parametrize(
    "sampling",
    [
        Sampling(0.7, repetition_penalty=1.3, presence_penalty=0.4, frequency_penalty=0.2, logit_bias={7: 3.0}),
        Sampling(1.2, top_k=40, top_p=0.9, min_p=0.05),
        Sampling(top_p=0.8),
    ],
    ids=["penalties", "filters", "nucleus that ends among the bins"],
)
def test_a_table_of_part_of_the_vocabulary_reproduces_the_sampler(sampling):
    model = tiny_model("llama", vocab_size=3000)
    experiences = rollouts(model, sampling, size=(2, 12, 8))
    runner = Runner(model, columns=128)
    with session(model):
        table = table_of(runner.run("", dict(enumerate(experiences))))
        unaware = table_of(runner.run("", dict(enumerate(changed(experiences, sampling=Sampling(0.9))))))
    # Penalties do not reach a token inside a bin.
    tolerance = 0.005 if sampling.reweights else 0.002
    torch.testing.assert_close(predict(table, AS_DECLARED), table.sampler_logprobs(), rtol=0, atol=tolerance)
    if not sampling.reweights:
        guess = Hypothesis(**{name: getattr(sampling, name) for name in ("temperature", "top_k", "top_p", "min_p")})
        torch.testing.assert_close(predict(unaware, guess), table.sampler_logprobs(), rtol=0, atol=tolerance)


def test_penalties_count_from_the_start_of_each_turn():
    model = tiny_model("llama", vocab_size=100)
    (experience,) = rollouts(model, size=(1, 6, 30))
    mask = (torch.arange(30) < 10) | (torch.arange(30) >= 14)
    for engine in ("vllm", "sglang"):
        sampling = Sampling(repetition_penalty=1.5, frequency_penalty=0.7)
        joined = replace(experience, tokens=experience.tokens % 5, action_mask=mask, sampling=sampling, engine=engine)
        scores = replay.score(model, replay.collate([joined])).logprobs[0].detach()
        diagnosis = doctor(model, [replace(joined, logprobs=scores)])
        torch.testing.assert_close(diagnosis.samples[0].trainer_logprobs[mask], scores[mask])
        assert diagnosis.samples[0].trainer_logprobs[~mask].isnan().all()


def test_a_model_in_training_is_left_as_it_was():
    model = tiny_model()
    experiences = rollouts(model, TOP_8, masks=True, size=(4, 8, 12))
    model = get_peft_model(model, LoraConfig(target_modules=["q_proj"], lora_dropout=0.5)).train()
    random_state = torch.get_rng_state()
    assert doctor(model, replay.collate(experiences)).verdict == "healthy"
    assert all(module.training and not module._forward_hooks for module in model.modules())
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.filterwarnings("ignore::replay.errors.ReplayWarning")
@pytest.mark.parametrize("fails", [False, True])
def test_each_modules_mode_survives_and_so_does_what_train_switches(fails, monkeypatch):
    model = tiny_model()
    experiences = rollouts(model, size=(2, 4, 2))

    def train(self, mode=True):
        self.has_training_kernels = mode  # as transformers does under use_kernels
        return torch.nn.Module.train(self, mode)

    monkeypatch.setattr(type(model), "train", train)
    model.train().model.layers[1].eval()
    modes = [module.training for module in model.modules()]
    if fails:
        model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(ReplayError) if fails else nullcontext():
        doctor(model, experiences)
    assert model.has_training_kernels and [module.training for module in model.modules()] == modes


def test_the_json_of_format_1_keeps_its_keys_and_their_meaning():
    model = tiny_model()
    experiences = rollouts(model, TOP_8, masks=True, size=(4, 8, 12))
    spoilt = changed(experiences, sampling=Sampling(1.0, top_k=8), routed_experts=lambda each: each[:, [0, 2, 1]])
    texts = (DATA / "doctor_v1.json").read_text(), json.dumps(doctor(model, spoilt).to_dict())
    # One sentence quotes what fp32 rounding leaves, which differs between machines.
    (before, shape), (after, current_shape) = (
        tree_flatten(json.loads(re.sub(r" to [\d.]+e-0[6-9]", " to 0", text))) for text in texts
    )
    assert current_shape == shape
    assert after == [pytest.approx(each, rel=1e-3, abs=1e-5) if type(each) is float else each for each in before]


def test_the_function_hides_no_package():
    assert importlib.util.find_spec("replay.diagnostics.doctor") is None


def test_what_training_refuses_is_examined_with_a_note():
    model = tiny_model("llama")
    diagnosis = doctor(model, changed(rollouts(model, Sampling(0.6)), sampling=None, logprob_kind=None))
    assert diagnosis.findings[0].details == {"temperature": 0.6}
    assert "No sampling settings came with 8 sequences" in diagnosis.notes[0]
    assert (diagnosis.router_disagreement, [each.name for each in diagnosis.remedies]) == ({}, ["nothing", "fp32"])

    greedy = rollouts(model, Sampling(top_k=1), declared=Sampling(0.0), reports="raw")
    diagnosis = doctor(model, greedy)
    assert (diagnosis.verdict, "8 greedy sequences" in diagnosis.notes[0]) == ("healthy", True)


def test_a_large_file_is_sampled_in_groups_and_long_sequences_are_cut():
    def sample(index, length):
        tokens = [index // 4] * 50 + [1] * length
        return replay.Experience(tokens=tokens, prompt_length=50, logprobs=[-1.0] * length)

    short = [sample(index, 10) for index in range(400)]
    assert len(select(short, 9000)) == 400
    prompts = [int(each.tokens[0]) for each in select(short, 900)]
    assert (len(prompts), len(set(prompts))) == (40, 10)
    assert max(prompts) > 50
    assert [each.completion_length for each in select([sample(index, 5000) for index in range(20)], 4000)] == [500] * 7


def test_naming_the_samples_leaves_the_callers_alone():
    given = replay.Experience(tokens=[1, 2, 3], prompt_length=2, logprobs=[-1.0])
    assert (select([given], 10)[0].origin, given.origin) == ("sample 0", None)


def test_a_file_in_which_only_some_samples_have_routes_is_examined(tmp_path):
    model = tiny_model()
    with (tmp_path / "mixed.jsonl").open("w") as file:
        for number, each in enumerate(rollouts(model, size=(2, 4, 2))):
            ids, logprobs = each.tokens.tolist(), [{"logprob": value} for value in each.logprobs.tolist()]
            choice = {"index": 0, "token_ids": ids[4:], "logprobs": {"content": logprobs}, "finish_reason": "length"}
            choice["routed_experts"] = each.routed_experts.tolist() if number else None
            request = {"token_ids": ids[:4], "sampling_params": {"temperature": 1.0}}
            print(json.dumps({"request": request, "response": {"choices": [choice]}}), file=file)
    with pytest.raises(ReplayError, match="routed_experts is missing, although other samples have it"):
        replay.load(tmp_path / "mixed.jsonl")
    samples = doctor(model, tmp_path / "mixed.jsonl").samples
    assert [sample.route_disagreement is None for sample in samples] == [True, False]


def test_bad_input_names_its_cause():
    model = tiny_model()
    experiences = rollouts(model, size=(2, 4, 2))
    with pytest.raises(ReplayError, match="None of the 2 samples has a completion token"):
        doctor(model, changed(experiences, action_mask=[False, False]))
    with pytest.raises(ReplayError, match="takes experiences or a path"):
        doctor(model, [{"choices": []}])
    other_model = changed(experiences, routed_experts=lambda each: each[:, :2])
    with pytest.raises(ReplayError, match="sample 0: routes have 2 layers"):
        doctor(model, other_model)
    assert doctor(model, other_model, routes=False).router_disagreement == {}
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(ReplayError, match="logits are not finite"):
        doctor(model, experiences)


def diagnose_on_ranks(rank):
    model = tiny_model()
    healthy = rollouts(model, TOP_8, masks=True)
    shifted = changed(healthy, routed_experts=lambda each: each.roll(1, 0))
    replicated = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(model))
    found = [causes(doctor(replicated, shifted))] if rank == 0 else []

    mesh = init_device_mesh("cpu", (2,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    found.append(causes(doctor(model, shifted if rank == 0 else healthy)))
    found.append(doctor(model, healthy if rank == 0 else []).verdict)
    try:
        found.append(
            doctor(
                model, healthy if rank == 0 else changed(healthy, tokens=lambda each: each + 999, support=None)
            ).verdict
        )
    except ReplayError:
        found.append("refused")
    assert all(isinstance(parameter, DTensor) for parameter in model.parameters())
    replay.score(model, replay.collate(healthy)).logprobs.sum().backward()
    dist.barrier()
    return found


@pytest.mark.slow
def test_ranks_that_need_different_numbers_of_passes_do_not_hang():
    first, second = run_ranks(diagnose_on_ranks)
    assert first == [["routes_shifted"], ["routes_shifted"], "healthy", "healthy"]
    assert second == [[], "too_few_tokens", "refused"]
