import pytest
import torch

import replay
from tests.losses.steps import RECIPES, Step

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_the_loss_equals_the_cpus_and_never_waits_for_the_device(recipe, device, on_waiting):
    def leaves(place):
        batch = Step(dtype=torch.float32).micro_batch()
        for record in (batch, batch.members):
            tensors = {name: x for name, x in vars(record).items() if torch.is_tensor(x)}
            vars(record).update(
                {name: x.detach().to(place).requires_grad_(x.requires_grad) for name, x in tensors.items()}
            )
        return batch

    on_cpu, on_gpu = leaves("cpu"), leaves(device)
    expected = on_cpu.loss(recipe)
    expected.loss.backward()
    with on_waiting("error"):
        out = on_gpu.loss(recipe, replay.totals([on_gpu.counted(recipe)]))
        out.loss.backward()
    torch.testing.assert_close(on_gpu.logprobs.grad.cpu(), on_cpu.logprobs.grad, rtol=1e-4, atol=1e-6)
    assert out.metrics.reduce() == pytest.approx(expected.metrics.reduce(), rel=1e-3, abs=1e-5)
