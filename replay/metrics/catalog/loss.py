"""Keys that say what the loss did. "Signal" is the sum of |advantage| over tokens."""

from replay.metrics.catalog.mismatch import LENGTH_LABELS
from replay.metrics.entry import Entry

ENTRIES: tuple[Entry, ...] = (
    Entry("loss/total", "The step's loss. If sequences were counted but never scored, the loss over the others."),
    Entry("loss/clip_share", "Share of tokens that the objective clipped or dropped.", healthy=(None, 0.2)),
    Entry("loss/clip_positive_share", "Share of tokens clipped with a positive advantage."),
    Entry("loss/clip_negative_share", "Share of tokens clipped with a negative advantage, dual clip included."),
    Entry("loss/anchor_k1", "Mean of -log r: how far the policy is from the objective's anchor."),
    Entry("loss/clamped_tokens", "Tokens with no gradient because log r was beyond ±20.", "sum", (None, 0)),
    Entry("loss/reference_kl", "Token mean of the recipe's estimate of KL to the reference (k3 if it has none)."),
    Entry("loss/centering_abs_mean", "Mean size of the score-centering term, before the advantage."),
    Entry("loss/uncentered_share", "Share of tokens that centering skipped for want of members.", healthy=(None, 0)),
    Entry("weight/mean", "Token mean of the importance weight, before normalisation.", healthy=(0.5, 2), neutral=1),
    Entry("weight/min", "Smallest weight.", "min", neutral=1),
    Entry("weight/max", "Largest weight.", "max", neutral=1),
    Entry(
        "weight/ess", "Effective sample size of the weights, as a share of the tokens.", "ess", (0.5, None), neutral=1
    ),
    Entry("weight/lowered_share", "Share of tokens whose weight is below their ratio: truncated or masked."),
    Entry("weight/raised_share", "Share of tokens whose weight is above their ratio."),
    Entry(
        "weight/lost_by_length_*",
        "1 minus the mean weight after rejection, by sequence length. Sequence weights fade on long completions.",
        labels=LENGTH_LABELS,
    ),
    Entry("rejected/token_share", "Share of tokens that any rule rejected.", healthy=(None, 0.2)),
    Entry("rejected/sequence_share", "Share of sequences with at least one rejected token."),
    Entry("rejected/by_*", "Share of tokens that one rule rejected, whatever the others said."),
    Entry("discarded/objective", "Share of the signal that the objective's clip or gate removed.", healthy=(None, 0.2)),
    Entry("discarded/weight", "Share of the signal removed by truncating or masking the weight.", healthy=(None, 0.2)),
    Entry("discarded/rejection", "Share of the signal on rejected tokens.", healthy=(None, 0.2)),
    Entry("discarded/by_*", "Share of the signal on the tokens that one rule rejected."),
)
