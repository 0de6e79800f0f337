"""A small optimiser step whose only parameter is a table of logits, and every kind of recipe to run on it."""

from dataclasses import dataclass, replace

import torch

import replay
from replay import losses
from replay.losses import PRESETS, preset

VOCABULARY, MEMBERS = 9, 4
RULES = [losses.RatioBand(0.5, 2), losses.K3(0.3, "seq_mean"), losses.Stale(5)]
RECIPES = {
    **PRESETS,
    "token_normalised": preset("tis", weight={"normalize": True}, aggregation="token-sum"),
    "sequence_normalised": preset("reinforce", weight={"level": "sequence", "normalize": True}),
    "centered_normalised": preset("score_centering", weight={"normalize": True}, reject=[losses.Veto(0.05)]),
    "shrinking_tokens": preset("dapo", reject=RULES, shrink_denominator=True, kl={"coef": 0.1}),
    "shrinking_sequences": preset("gspo", reject=RULES, shrink_denominator=True),
    "ranked_twice": preset(
        "m2po", weight={"name": "vespo", "normalize": True}, reject=[losses.RouteDrift(0.3, 2, [4]), losses.Veto(0.05)]
    ),
    "penalised": preset(
        "cispo",
        weight=losses.Clip(0.9, 1.1, level="geometric"),
        reject=[losses.OffPolicySequence(0.05), losses.K2(0.5)],
        kl={"coef": 0.1, "estimator": "unbiased"},
        entropy_bonus=0.1,
        aggregation="seq-mean-token-sum",
    ),
}


@dataclass
class MicroBatch:
    logprobs: torch.Tensor
    sampler_logprobs: torch.Tensor
    advantages: torch.Tensor
    mask: torch.Tensor
    old_logprobs: torch.Tensor
    ref_logprobs: torch.Tensor
    entropy: torch.Tensor
    staleness: torch.Tensor
    members: object
    route_drift: torch.Tensor

    def loss(self, recipe, totals=None):
        extra = {"members": self.members, "ref_logprobs": self.ref_logprobs, "entropy": self.entropy}
        return self._call(replay.policy_loss, recipe, totals=totals, **extra)

    def counted(self, recipe):
        return self._call(losses.correct, recipe) if recipe.needs_prepass else self.mask

    def map(self, function):
        """`function` is applied to every floating-point tensor, the members' too."""
        return replace(_map(self, function), members=_map(self.members, function))

    def _call(self, function, recipe, **extra):
        old = self.old_logprobs if recipe.needs_old_logprobs else None
        tensors = self.logprobs, self.sampler_logprobs, self.advantages, self.mask
        extra |= {"staleness": self.staleness, "route_drift": self.route_drift}
        return function(*tensors, recipe=recipe, old_logprobs=old, **extra)


def _map(record, function):
    floats = {name: x for name, x in vars(record).items() if torch.is_tensor(x) and x.is_floating_point()}
    return replace(record, **{name: function(x) for name, x in floats.items()})


class Step:
    """Sequences of the given lengths, sampled from a noisy copy of the trainer on its four likeliest tokens."""

    def __init__(self, lengths=(3, 20, 1, 7, 0, 12, 18, 5), dtype=torch.float64):
        generator = torch.Generator().manual_seed(0)

        def noise(*shape):
            return torch.randn(*shape, generator=generator, dtype=dtype)

        self.lengths = lengths
        shape = len(lengths), max(*lengths, 1)
        self.logits = noise(*shape, VOCABULARY).requires_grad_()
        sampler_logits, self.ids = (self.logits.detach() + 0.6 * noise(*shape, VOCABULARY)).topk(MEMBERS)
        self.member_logprobs = sampler_logits.log_softmax(-1)
        choice = torch.multinomial(self.member_logprobs.exp().flatten(0, 1), 1, generator=generator).view(*shape, 1)
        self.tokens = self.ids.gather(-1, choice)[..., 0]
        self.sampler_logprobs = self.member_logprobs.gather(-1, choice)[..., 0]
        trainer = self.logits.detach().gather(-1, self.ids).log_softmax(-1).gather(-1, choice)[..., 0]
        self.old_logprobs, self.ref_logprobs = (trainer * (0.2 * noise(*shape)).exp() for _ in range(2))
        self.advantages = noise(len(lengths))
        self.staleness = torch.randint(7, shape, generator=generator)
        self.route_drift = noise(len(lengths)).sigmoid()
        self.mask = torch.arange(shape[1]) < torch.tensor(lengths)[:, None]
        self.mask[:, 4:6] = False

    def micro_batch(self, rows=None):
        """Padded to its own longest sequence, as a collator would."""
        rows = list(range(len(self.lengths))) if rows is None else rows
        at = rows, slice(max(1, *(self.lengths[row] for row in rows)))
        counts = torch.full((self.mask[at].numel(),), MEMBERS)
        support = replay.Support(self.ids[at].flatten(), counts, self.member_logprobs[at].flatten())
        scored = replay.token_logprobs(self.logits[at], self.tokens[at], support=support, entropy_grad=True)
        return MicroBatch(
            logprobs=scored.logprobs,
            sampler_logprobs=self.sampler_logprobs[at],
            advantages=self.advantages[rows],
            mask=self.mask[at],
            old_logprobs=self.old_logprobs[at],
            ref_logprobs=self.ref_logprobs[at],
            entropy=scored.entropy,
            staleness=self.staleness[at],
            members=scored.members,
            route_drift=self.route_drift[rows],
        )

    def gradient(self, loss):
        return torch.autograd.grad(loss, self.logits, retain_graph=True)[0]

    def whole(self, recipe, batch=None):
        """The gradient and the metrics of one call that is the whole step."""
        out = (batch or self.micro_batch()).loss(recipe)
        return self.gradient(out.loss), out.metrics

    def accumulate(self, recipe, batches):
        totals = replay.totals([batch.counted(recipe) for batch in batches])
        outs = [batch.loss(recipe, totals) for batch in batches]
        gradient = sum((self.gradient(out.loss) for out in outs), torch.zeros_like(self.logits))
        return gradient, sum((out.metrics for out in outs), replay.Metrics())


def run(recipe, logprobs, sampler_logprobs, advantages, mask=None, **options):
    """The loss of literal numbers in float64, and its gradient with respect to `logprobs`."""

    def tensor(values):
        return torch.as_tensor(values, dtype=torch.float64).detach().clone()

    logprobs = tensor(logprobs).requires_grad_()
    mask = torch.ones_like(logprobs) if mask is None else tensor(mask)
    options = {name: tensor(value) if isinstance(value, list) else value for name, value in options.items()}
    out = replay.policy_loss(logprobs, tensor(sampler_logprobs), tensor(advantages), mask, recipe=recipe, **options)
    return out, torch.autograd.grad(out.loss, logprobs, retain_graph=True)[0]


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(actual, torch.as_tensor(expected, dtype=actual.dtype), **tolerances)
