"""The meta device stands in for a GPU: it is not the host, and reading a value from it fails."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import replay
from tests.models import tiny_model
from tests.rollout_factory import sample_experiences


class MixedDevices(TorchDispatchMode):
    """On a GPU, such an operator fails, or copies its host operand and waits."""

    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor) and leaf.ndim]
        if len({tensor.device for tensor in tensors}) > 1:
            self.operators.add(func)
        return func(*args, **(kwargs or {}))


@pytest.fixture(scope="module")
def experiences():
    return sample_experiences(tiny_model("mixtral", seed=1), lengths=(2, 4))


@pytest.mark.parametrize(("layout", "window", "rebuilt"), [("shared", None, False), ("packed", 4, True)])
def test_a_micro_batch_neither_waits_for_the_device_nor_mixes_it_with_the_host(experiences, layout, window, rebuilt):
    if rebuilt:
        sampling = replace(experiences[0].sampling, repetition_penalty=1.2)
        experiences = [replace(each, support=None, sampling=sampling) for each in experiences]
    model, batch = tiny_model("mixtral", sliding_window=window), replay.collate(experiences)
    model.set_experts_implementation("batched_mm")  # the others read their experts' loads on the host
    options = {"layout": layout, "rebuild_support": rebuilt, "load_balancing": True}
    replay.score(model, batch, **options)  # the checks of a first call do read values
    model.to("meta")
    with MixedDevices() as mixed:
        scores = replay.score(model, batch.to("meta"), **options)
        results = [scores.logprobs, scores.entropy, scores.routes, scores.route_disagreement]
        (scores.logprobs.sum() + scores.load_balancing_loss.sum()).backward()
    assert mixed.operators == set()
    assert all(tensor.is_meta for tensor in results)
    assert all(parameter.grad is not None for parameter in model.parameters())
