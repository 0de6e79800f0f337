"""Router replay on a GPU, where backward runs on autograd's own thread and a synchronisation costs time."""

import pytest
import torch

from replay.routing import force_routes
from tests.models import tiny_model
from tests.routing.helpers import assert_identical, loss_of, random_routes, random_tokens, take_gradients

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_gradients_equal_the_cpus(reentrant, device):
    model, tokens = tiny_model(dtype=torch.float64).train(), random_tokens()
    routes = random_routes(model, tokens)

    def gradients(place):
        with force_routes(model.to(place), routes, load_balancing=True) as run:
            loss = loss_of(model, tokens.to(place))
        (loss + run.load_balancing_loss().sum()).backward()
        assert_identical(run.routes.cpu(), routes)
        return take_gradients(model)

    expected = gradients("cpu")
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(gradients(device), expected, check_device=False, rtol=1e-4, atol=1e-5)


def test_host_routes_and_weights_cause_no_synchronisation(device, on_waiting):
    model, tokens = tiny_model(mlp_only_layers=[1]).to(device), random_tokens()
    routes, weights, on_device = random_routes(model, tokens), torch.ones_like(tokens), tokens.to(device)
    with on_waiting("error"):
        with force_routes(model, routes, load_balancing=True) as run, on_waiting("default"):
            loss_of(model, on_device)  # the model's own code may wait
        metrics, used, loss = run.metrics(weights), run.routes, run.load_balancing_loss(weights)
    assert_identical(used.cpu(), routes)
    assert metrics["routing/replayed_share"] == 1
    assert (loss > 0).all()
