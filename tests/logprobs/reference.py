"""A plain dense float64 scorer, and random cases to hold against it."""

from dataclasses import dataclass

import torch

from replay.logprobs import linear_logprobs, token_logprobs
from replay.rollouts import Support


@dataclass
class Case:
    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    tokens: torch.Tensor
    rows: list[list[int]]
    replayed: torch.Tensor
    temperature: torch.Tensor

    @property
    def support(self):
        return Support.from_rows(self.rows)

    @property
    def leaves(self):
        return [x for x in (self.hidden, self.weight, self.bias) if x is not None and x.requires_grad]

    def logits(self):
        bias = None if self.bias is None else self.bias.double()
        return torch.nn.functional.linear(self.hidden.double(), self.weight.double(), bias)

    def score(self, entry="linear", **options):
        options = {"support": self.support, "temperature": self.temperature, "replayed": self.replayed, **options}
        if entry == "linear":
            return linear_logprobs(self.hidden, self.weight, self.tokens, bias=self.bias, **options)
        return token_logprobs(self.logits(), self.tokens, **options)

    def kept(self):
        kept = torch.ones(len(self.rows), len(self.weight), dtype=torch.bool, device=self.hidden.device)
        for row, members in enumerate(self.rows):
            if members and self.replayed[row]:
                kept[row] = False
                kept[row, members] = True
        return kept

    def expected(self, logits=None, kept=None):
        """Sampled logprobs, entropies and member logprobs, given the logits just before temperature."""
        logits = self.logits() if logits is None else logits
        kept = self.kept() if kept is None else kept
        tempered = logits / self.temperature.to(logits)[:, None]
        logprobs = tempered.masked_fill(~kept, -torch.inf).log_softmax(1)
        entropy = -(logprobs.exp() * logprobs.masked_fill(~kept, 0)).sum(1)
        members = torch.cat([logprobs[row, members] for row, members in enumerate(self.rows)])
        return logprobs[torch.arange(len(logits)), self.tokens], entropy, members


def random_case(sizes, *, heads=(), vocabulary=61, width=24, dtype=torch.float64, bias=True, device="cpu"):
    """One row per entry of `sizes`, with that many members. Rows listed in `heads` are top-k heads."""
    rows = [torch.randperm(vocabulary)[:size].tolist() for size in sizes]
    tokens = torch.randint(vocabulary, (len(rows),))
    for row, members in enumerate(rows):
        if members and (row not in heads or row % 2):
            tokens[row] = members[torch.randint(len(members), ())]

    def leaf(*shape, std=1.0):
        return (std * torch.randn(shape, dtype=torch.float64)).to(device, dtype).requires_grad_()

    return Case(
        hidden=leaf(len(rows), width),
        weight=leaf(vocabulary, width, std=2 / width**0.5),
        bias=leaf(vocabulary) if bias else None,
        tokens=tokens,
        rows=rows,
        replayed=torch.tensor([row not in heads for row in range(len(rows))], dtype=torch.bool),
        temperature=0.5 + torch.rand(len(rows), dtype=torch.float64),
    )


def softcap(logits):
    return 3 * torch.tanh(logits / 3)


def outputs_of(result):
    members = result.logprobs.new_zeros(0) if result.members is None else result.members.logprobs
    return result.logprobs.flatten(), result.entropy.flatten(), members


def gradients_of(outputs, leaves):
    """Gradients of one fixed random combination of all the outputs."""
    generator = torch.Generator().manual_seed(1)
    loss = sum((x * torch.randn(x.shape, generator=generator).to(x)).sum() for x in outputs)
    return torch.autograd.grad(loss, leaves)


def assert_matches(result, expected, leaves, *, rounded_terms=False):
    """Values to the accuracy of the arithmetic, and gradients to one rounding in their own dtype.

    With `rounded_terms`, the terms of a gradient's sum were rounded too, so its error is relative to the largest.
    """
    outputs = outputs_of(result)
    tolerance = 1e-11 if result.logprobs.dtype == torch.float64 else 2e-5
    for ours, theirs in zip(outputs, expected, strict=True):
        torch.testing.assert_close(ours.double(), theirs, atol=tolerance, rtol=0)
    expected = [
        theirs if ours.requires_grad else theirs.detach() for ours, theirs in zip(outputs, expected, strict=True)
    ]
    for ours, theirs in zip(gradients_of(outputs, leaves), gradients_of(expected, leaves), strict=True):
        scale = max(theirs.abs().max().item(), 1.0)
        eps = torch.finfo(ours.dtype).eps
        torch.testing.assert_close(ours, theirs, atol=(tolerance + eps * rounded_terms) * scale, rtol=2 * eps)
