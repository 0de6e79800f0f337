"""Each preset's exact bias and variance, with each replay on and off: `python -m benchmarks.exact_gradient`.

On the models of `enumeration.py`, a recipe's gradient for one sequence is its gradient at that sequence's logits times
the logits' Jacobian. The Jacobian is computed once for each routing, so a further recipe costs one call of the loss.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import replay
from benchmarks.enumeration import LENGTH, PROMPT, VOCABULARY, Enumeration, enumeration
from replay import losses
from replay.diagnostics.remedies import Estimate
from replay.losses import PRESETS, Recipe
from replay.scoring import route_drift

SAMPLERS: dict[str, dict[str, Any]] = {
    "1% noise": {"noise": 0.01},
    "5% noise": {"noise": 0.05},
    "4 steps stale": {"stale_steps": 4},
    "5% noise, 1 step stale": {"noise": 0.05, "stale_steps": 1},
    "1% noise, top-p 0.8": {"noise": 0.01, "top_p": 0.8},
    "4 steps stale, top-p 0.8": {"stale_steps": 4, "top_p": 0.8},
}
# M2PO and RDC take their cut-offs from a step of about this many sequences, each in proportion to its probability.
STEP = 4096
_RECIPES = {
    "no correction": Recipe(objective=losses.Reinforce()),
    "sequence ratio": Recipe(objective=losses.Reinforce(), weight=losses.Ratio(level="sequence")),
    **PRESETS,
}


def distinct_recipes() -> dict[str, Recipe]:
    """With one length and one prompt, aggregation and the scale of advantages only multiply the gradient."""
    names = defaultdict(list)
    for name, recipe in _RECIPES.items():
        names[replace(recipe, aggregation="token-sum", advantages="dr_grpo")].append(name)
    return {", ".join(same): recipe for recipe, same in names.items()}


def _logits_and_jacobian(model: nn.Module, batch: replay.Batch, routes: bool) -> tuple[Tensor, Tensor, Tensor]:
    """For the M distinct beginnings: logits [M, V], their Jacobian [M·V, parameters], and each token's beginning."""
    logits, jacobian, beginnings = [], [], []
    for end in range(len(PROMPT), len(PROMPT) + LENGTH):
        inputs, beginning = batch.input_ids[:, :end].unique(dim=0, return_inverse=True)
        beginnings.append(beginning + sum(map(len, logits)))
        sharing = (beginning == torch.arange(len(inputs))[:, None]).byte().argmax(1)
        for rows in sharing.split(8):  # Each direction goes back through all the rows of its pass.
            with replay.force_routes(model, batch.routes[rows, :end]) if routes else nullcontext():
                last = model(batch.input_ids[rows, :end], use_cache=False).logits[:, -1]
            directions = torch.eye(last.numel(), dtype=last.dtype)
            columns = torch.autograd.grad(last.flatten(), list(model.parameters()), directions, is_grads_batched=True)
            logits.append(last.detach())
            jacobian.append(torch.cat([column.flatten(1) for column in columns], 1))
    return torch.cat(logits), torch.cat(jacobian), torch.stack(beginnings, 1)


class Moments:
    """The exact mean and variance of one sequence's gradient, under the sampler's routes or the trainer's own."""

    def __init__(self, world: Enumeration, routes: bool, age: int = 0) -> None:
        self._world, self._age, self._batch = world, age, replay.collate(world.experiences)
        logits, self._jacobian, beginnings = _logits_and_jacobian(world.trainer, self._batch, routes)
        self._entries = (beginnings[..., None] * VOCABULARY + torch.arange(VOCABULARY)).flatten(1)
        self._gram = (self._jacobian @ self._jacobian.T)[self._entries[:, :, None], self._entries[:, None]]
        self._logits, self._tokens = logits[beginnings].requires_grad_(), self._batch.input_ids[:, -LENGTH:]
        self._support = replay.Support.concat(each.support for each in world.experiences)
        with torch.no_grad():
            self._drift = route_drift(
                world.trainer, self._batch, replay.score(world.trainer, self._batch, routes=False)
            )

    def __call__(self, recipe: Recipe, advantages: Tensor, support: bool) -> tuple[Tensor, float]:
        """The mean gradient, towards more reward, and the trace of its covariance."""
        batch, probabilities, members = self._batch, self._world.probabilities, self._support
        if not support:
            members = replay.Support(members.ids, members.counts, members.logprobs, replayed=False)
        scored = replay.token_logprobs(self._logits, self._tokens, support=members)
        inputs = {"logprobs": scored.logprobs, "sampler_logprobs": batch.sampler_logprobs, "mask": batch.mask}
        inputs |= {"advantages": advantages, "route_drift": self._drift}
        inputs |= {"staleness": torch.full_like(advantages, self._age)}
        if recipe.needs_old_logprobs:
            inputs["old_logprobs"] = scored.logprobs.detach()
        totals = None
        if recipe.needs_prepass:
            step = torch.repeat_interleave((probabilities * STEP).round().long())
            totals = replay.totals([losses.correct(**{name: x[step] for name, x in inputs.items()}, recipe=recipe)])
        loss = replay.policy_loss(**inputs, recipe=recipe, members=scored.members, totals=totals).loss
        at_logits = torch.autograd.grad(-loss, self._logits)[0].flatten(1)
        expected = at_logits.new_zeros(len(self._jacobian))
        expected.index_add_(0, self._entries.flatten(), (probabilities[:, None] * at_logits).flatten())
        mean = expected @ self._jacobian
        square = torch.einsum("n,ni,nij,nj->", probabilities, at_logits, self._gram, at_logits)
        return mean, (square - mean @ mean).item()


def measure(seed: int, sampler: str) -> Iterator[dict[str, Any]]:
    """A bias is a distance over the true gradient's length. A variance is over the squared length of the trainer's."""
    world = enumeration(seed, **SAMPLERS[sampler])
    truths = {name: world.true_gradient(getattr(world, name)) for name in ("sampler", "trainer", "served")}
    advantages = {"centred": world.rewards - world.rewards @ world.probabilities, "raw": world.rewards}
    for routes in (False, True):
        moments = Moments(world, routes, SAMPLERS[sampler].get("stale_steps", 0))
        supports = (False, True) if world.top_p < 1 else (True,)
        for support, rewards, (name, recipe) in product(supports, advantages, distinct_recipes().items()):
            if routes and recipe.needs_route_drift:
                continue
            mean, variance = moments(recipe, advantages[rewards], support)
            row = {"seed": seed, "sampling": sampler, "rewards": rewards, "recipe": name}
            row |= {
                "routes": routes,
                "support": support,
                "variance": variance / truths["trainer"].square().sum().item(),
            }
            yield row | {target: ((mean - truth).norm() / truth.norm()).item() for target, truth in truths.items()}


def tables(rows: list[dict[str, Any]]) -> Iterator[str]:
    """Means over seeds. The last column is the paired change that routes make to the bias against what is served."""
    blocks: dict[Any, Any] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        figures = [row[key] for key in ("sampler", "trainer", "served", "variance")]
        blocks[row["sampling"], row["rewards"]][row["recipe"], row["support"], row["routes"]].append(figures)
    for (sampler, rewards), block in blocks.items():
        yield f"\n## {sampler}, {rewards} rewards\n"
        yield "| Recipe | Support | Routes | Bias: sampler | Bias: trainer | Bias: served next | Variance | By routes |"
        yield "|---" * 8 + "|"
        for (recipe, support, routes), seeds in sorted(block.items()):
            cells = [recipe, *("on" if each else "off" for each in (support, routes))]
            cells += [Estimate.of_mean(column).text(".2f") for column in np.transpose(seeds)]
            change = np.subtract(seeds, block[recipe, support, False])[:, 2]
            yield f"| {' | '.join(cells)} | {Estimate.of_mean(change).text('+.2f') if routes else ''} |"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.exact_gradient", description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--output", type=Path, default=Path("runs/exact_gradient.json"), help="every seed's figures")
    options = parser.parse_args()
    rows = [row for case in product(range(options.seeds), SAMPLERS) for row in measure(*case)]
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps(rows), encoding="utf-8")
    print("\n".join(tables(rows)))


if __name__ == "__main__":
    main()
