"""Inputs, routes and gradients for the routing tests."""

import torch

from replay.routing import find_routers


def random_tokens(batch=2, length=7, seed=0):
    return torch.randint(3, 100, (batch, length), generator=torch.Generator().manual_seed(seed))


def random_routes(model, tokens, seed=0):
    """Valid routes `[B, S, L, K]` that owe nothing to the model's own preferences."""
    routers = find_routers(model)
    size = (*tokens.shape, routers.num_layers, routers.num_experts)
    routes = torch.rand(size, generator=torch.Generator().manual_seed(seed)).topk(routers.top_k).indices
    routes[:, :, [layer for layer in range(routers.num_layers) if layer not in routers.moe_layers]] = -1
    return routes.to(torch.int16)


def logits_of(model, tokens, **inputs):
    return model(input_ids=tokens, use_cache=False, **inputs).logits


def loss_of(model, tokens):
    return logits_of(model, tokens).float().log_softmax(dim=-1).gather(-1, tokens[..., None]).mean()


def take_gradients(model):
    """The gradients that have accumulated, by parameter name. Clears them."""
    gradients = {
        name.replace("_checkpoint_wrapped_module.", ""): parameter.grad
        for name, parameter in model.named_parameters()
        if parameter.grad is not None
    }
    model.zero_grad()
    assert gradients
    return gradients


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def watch_experts(model):
    """A dict that fills with the ids `[N, K]` that each layer's fused experts receive."""
    received = {}
    for name, module in model.named_modules():
        if name.endswith(".experts"):
            layer = next(int(part) for part in name.split(".") if part.isdigit())
            module.register_forward_pre_hook(lambda _, args, layer=layer: received.update({layer: args[1]}))
    return received
