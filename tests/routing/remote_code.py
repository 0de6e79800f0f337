"""MoE blocks that transformers does not ship, for a tiny Llama."""

import torch
from torch import nn

from tests.models import randomise, tiny_model

EXPERTS, TOP_K, WIDTH = 8, 2, 32


def model_with(block):
    model = tiny_model("llama")
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for layer in model.model.layers:
            layer.mlp = block()
            randomise(layer.mlp)
    return model.eval()


def mlp():
    return nn.Sequential(nn.Linear(WIDTH, 8, bias=False), nn.SiLU(), nn.Linear(8, WIDTH, bias=False))


class XverseBlock(nn.Module):
    """The shape of XVERSE-MoE: a bare Linear as router, top-k inline, a list of experts and a shared one."""

    def __init__(self, norm_topk_prob=False):
        super().__init__()
        self.moe_top_k, self.norm_topk_prob = TOP_K, norm_topk_prob
        self.router = nn.Linear(WIDTH, EXPERTS, bias=False)
        self.experts = nn.ModuleList(mlp() for _ in range(EXPERTS))
        self.shared_experts = mlp()

    def forward(self, hidden_states):
        flat = hidden_states.flatten(0, 1)
        weights, ids = torch.topk(self.router(flat).softmax(dim=1, dtype=torch.float), self.moe_top_k, dim=-1)
        if self.norm_topk_prob:
            weights /= weights.sum(dim=-1, keepdim=True)
        return (self.dispatch(flat, ids, weights.to(flat.dtype)) + self.shared_experts(flat)).view_as(hidden_states)

    def dispatch(self, flat, ids, weights):
        output = torch.zeros_like(flat)
        for index, expert in enumerate(self.experts):
            tokens, slots = torch.where(ids == index)
            output.index_add_(0, tokens, (expert(flat[tokens]) * weights[tokens, slots, None]).to(output.dtype))
        return output


class FusedExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.empty(EXPERTS, WIDTH, WIDTH))

    def forward(self, flat, ids, weights):
        return torch.einsum("nd,nkde,nk->ne", flat, self.weight[ids], weights.to(flat.dtype))


class TomorrowRouter(nn.Module):
    """The usual pattern, with jitter and a load counter that a check must not disturb."""

    def __init__(self):
        super().__init__()
        self.top_k, self.num_experts = TOP_K, EXPERTS
        self.weight = nn.Parameter(torch.empty(EXPERTS, WIDTH))
        self.register_buffer("calls", torch.zeros((), dtype=torch.long))

    def forward(self, flat):
        self.calls += 1
        if self.training:
            flat = flat * torch.empty_like(flat).uniform_(0.9, 1.1)
        return self.pick(nn.functional.linear(flat, self.weight).sigmoid())

    def pick(self, scores):
        return scores.topk(self.top_k)


class TomorrowBlock(nn.Module):
    def __init__(self, router=TomorrowRouter):
        super().__init__()
        self.gate, self.experts = router(), FusedExperts()

    def forward(self, hidden_states):
        flat = hidden_states.flatten(0, 1)
        weights, ids = self.gate(flat)
        return self.experts(flat, ids, weights).view_as(hidden_states)
