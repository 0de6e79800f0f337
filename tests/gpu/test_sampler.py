"""The embedded sampler's CUDA graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import replay
from replay.errors import ReplayWarning
from replay.samplers import decoding
from tests.models import tiny_model
from tests.samplers.reference import gap, perturb, requests
from tests.samplers.test_embedded import embedded, of_varied_length

pytestmark = pytest.mark.gpu


@pytest.fixture
def graphs(monkeypatch):
    """One entry for each step that was captured."""
    made, capture = [], decoding.captured

    def captured(step, device):
        graph = capture(step, device)
        made.append(device)
        return graph

    monkeypatch.setattr(decoding, "captured", captured)
    return made


@torch.no_grad()
def mismatch(model, experiences):
    batch = replay.collate(experiences)
    scores = replay.score(model, batch)
    return (scores.logprobs.cpu() - batch.sampler_logprobs)[batch.mask].abs().mean(), scores.metrics


@pytest.mark.parametrize("family", ["llama", "granitemoe"])
def test_cuda_graphs_compute_what_a_plain_pass_does(family, graphs, device):
    model = tiny_model(family, dtype=torch.bfloat16).to(device)
    experiences = embedded(model, "bf16", stop=()).generate(of_varied_length(lengths=range(25, 201, 25)))
    difference, metrics = mismatch(model, experiences)
    assert difference < 0.03
    if family == "granitemoe":  # routes that were frozen at the capture would differ at most tokens
        assert metrics["routing/disagreement"] < 0.2
    # Before Hopper, grouped_mm may wait for the device.
    if device.type == "cuda" and (family == "llama" or torch.cuda.get_device_capability()[0] == 9):
        assert len(graphs) == 2


def test_graphs_use_the_latest_weights_and_hold_no_memory_afterwards(graphs):
    policy, held = tiny_model("llama").cuda(), []
    sampler = embedded(policy, stop=())
    for version in range(3):
        sampler.push(perturb(policy), version)
        assert mismatch(policy, sampler.generate(requests(max_new_tokens=24)))[0] < 1e-3
        torch.cuda.empty_cache()
        held.append(torch.cuda.memory_reserved())
    assert len(graphs) == 3
    assert held[2] <= held[1]


def test_another_thread_may_wait_for_the_device_and_sample_on_it(graphs, monkeypatch):
    model, step = tiny_model("llama").cuda(), decoding.CachedBatch._step
    with ThreadPoolExecutor(1) as other:
        assert mismatch(model, other.submit(embedded(model, stop=()).generate, of_varied_length()).result())[0] < 1e-3
        assert not graphs

        def beside_other_work(batch):
            assert other.submit(lambda: torch.ones(3, device="cuda").sum().item()).result() == 3
            return step(batch)

        monkeypatch.setattr(decoding.CachedBatch, "_step", beside_other_work)
        assert mismatch(model, embedded(model, stop=()).generate(of_varied_length()))[0] < 1e-3


@pytest.mark.parametrize("fault", ["waits", "raises in a capture", "breaks the capture"])
def test_a_step_that_cannot_be_captured_falls_back_and_leaves_the_device_usable(fault, graphs, monkeypatch):
    step = decoding.CachedBatch._step

    def faulty(batch):
        outputs, capturing = step(batch), torch.cuda.is_current_stream_capturing()
        if capturing and fault == "raises in a capture":
            raise torch.OutOfMemoryError("no room for the graph")
        if fault == "waits" or capturing:
            outputs[0].sum().item()
        return outputs

    monkeypatch.setattr(decoding.CachedBatch, "_step", faulty)
    model = tiny_model("llama").cuda()
    with pytest.warns(ReplayWarning, match="without CUDA graphs"):
        experiences = embedded(model, stop=()).generate(requests(max_new_tokens=24))
    assert not graphs
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    assert torch.rand(8, device="cuda").std() > 0
    assert gap(model.cpu(), experiences) < 1e-3
