"""Which kind of logprob the data holds, and what had to be assumed about it."""

from collections.abc import Iterator, Mapping

from replay.diagnostics.doctor.explain import Explanation
from replay.diagnostics.doctor.hypothesis import predict
from replay.diagnostics.doctor.search import DECISIVE, costs
from replay.diagnostics.doctor.table import Table, assumed_sampling
from replay.diagnostics.doctor.wording import count
from replay.rollouts import Experience, Sampling
from replay.rollouts.advice import how_to_get

# Where kinds give the same values, the first of them is named.
_PREFERENCE = ("processed", "raw", "tempered")


def fitted_kind(table: Table, explanation: Explanation, scale: float) -> str | None:
    """The kind that fits decisively better than every kind that predicts something else."""
    rows = table.of(explanation.samples).distinct()
    hypotheses = {kind: explanation.hypothesis.changed(kind=kind) for kind in _PREFERENCE}
    totals = {kind: float(costs(rows, each, scale).sum()) for kind, each in hypotheses.items()}
    best = min(_PREFERENCE, key=totals.__getitem__)
    predicted = predict(rows, hypotheses[best])
    rivals = [kind for kind, each in hypotheses.items() if not predict(rows, each).equal(predicted)]
    return best if all(totals[kind] - totals[best] >= DECISIVE for kind in rivals) else None


def is_ambiguous(experience: Experience) -> bool:
    """Training would refuse it until told its kind."""
    return experience.logprob_kind is None and assumed_sampling(experience) != Sampling()


def assumptions(samples: Mapping[int, Experience], kinds: Mapping[int, str | None]) -> Iterator[str]:
    """`kinds` holds the kind that each sample was found to have."""
    everything = list(samples.values())
    if unknown := sum(each.sampling is None for each in everything):
        yield (
            f"No sampling settings came with {count(unknown, 'sequence')}, so temperature 1 without truncation or "
            "penalties was assumed. Training needs them: pass the request, or sampling=, to load or decode."
        )
    if greedy := sum(each.sampling is not None and each.sampling.greedy for each in everything):
        yield f"{count(greedy, 'greedy sequence')} had to be scored at temperature 1, and cannot be trained on."
    for kind in _PREFERENCE:
        if found := sum(is_ambiguous(each) and kinds[sample] == kind for sample, each in samples.items()):
            yield (
                f"Nothing in {count(found, 'sequence')} states the kind of logprob. The values fit {kind} ones and "
                f'are scored as such; pass logprob_kind="{kind}" to load or decode.'
            )
    unrecorded = [
        each
        for sample, each in samples.items()
        if kinds[sample] == "processed" and assumed_sampling(each).truncates and not _has_mask(each)
    ]
    if unrecorded:
        yield (
            f"The truncation of {count(len(unrecorded), 'sequence')} was not recorded, so it is rebuilt from the "
            f"trainer's logits, as rebuild_support=True does. {how_to_get('support', unrecorded[0].engine)}"
        )


def _has_mask(experience: Experience) -> bool:
    return experience.support is not None and experience.support.replayed and len(experience.support.ids) > 0
