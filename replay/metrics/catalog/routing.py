"""Keys reported by forcing or recording routes."""

from replay.metrics.entry import Entry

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
)
