"""Keys reported by forcing or recording routes."""

from replay.metrics.entry import Entry


def _max_load(counts: list[list[float]]) -> float:
    loads = [max(layer) * len(layer) / sum(layer) for layer in counts if any(layer)]
    return sum(loads) / len(loads) if loads else 1.0


def _unused_share(counts: list[list[float]]) -> float:
    experts = [count for layer in counts if any(layer) for count in layer]
    return experts.count(0) / len(experts) if experts else 0.0


ENTRIES: tuple[Entry, ...] = (
    Entry("routing/replayed_share", "Share of (token, MoE layer) pairs whose experts were forced to the record."),
    Entry(
        "routing/disagreement",
        "Share of the replayed pairs where the trainer's router would have chosen another set of experts.",
        healthy=(None, 0.5),
    ),
    Entry("routing/disagreement/layer_*", "The same in one decoder layer; 0 in a dense one.", healthy=(None, 0.75)),
    Entry("routing/token_disagreement", "Share of the replayed tokens with a disagreement in at least one layer."),
    Entry("routing/entropy", "Mean entropy of the routers' distributions over experts, in nats."),
    Entry("routing/expert_counts", "Tokens that each expert received, with one row per decoder layer.", "table"),
    Entry(
        "routing/max_load",
        "Tokens of a layer's busiest expert over those of its average one, averaged over MoE layers. 1 is even.",
        "derived",
        neutral=1.0,
        source="routing/expert_counts",
        read=_max_load,
    ),
    Entry(
        "routing/unused_experts",
        "Share of all experts that received no token.",
        "derived",
        source="routing/expert_counts",
        read=_unused_share,
    ),
)
