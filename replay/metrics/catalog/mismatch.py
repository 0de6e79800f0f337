"""Keys that compare the sampler with the trainer. The ratio is the trainer's probability over the sampler's."""

import math

from replay.metrics.entry import Entry, Histogram

# Where each bucket after the first begins.
LENGTH_STARTS = (16, 64, 256, 1024, 4096)
PROBABILITY_STARTS = (0.01, 0.1, 0.5, 0.9)
STALENESS_STARTS = (1, 2, 4, 8)

LENGTH_LABELS = ("0000-0015", "0016-0063", "0064-0255", "0256-1023", "1024-4095", "4096-up")
_PROBABILITY_LABELS = ("00-01pct", "01-10pct", "10-50pct", "50-90pct", "90-100pct")
_STALENESS_LABELS = ("0", "1", "2-3", "4-7", "8-up")

# Four bins per power of two, from 2**-16 up to the clamp at 20, on either side of one bin around 0.
LOG_RATIO_MIN_EXPONENT = -16
LOG_RATIO_BINS_PER_SIDE = 81
_SIZES = [2.0 ** (LOG_RATIO_MIN_EXPONENT + i // 4) * (1 + i % 4 / 4) for i in range(LOG_RATIO_BINS_PER_SIDE + 1)]
_LOG_RATIO_EDGES = (*(-size for size in reversed(_SIZES)), *_SIZES)


def _ratio_quantile(percent: int) -> Entry:
    def read(histogram: Histogram) -> float:
        return math.exp(histogram.quantile(percent / 100))

    meaning = f"Percentile {percent} of the token ratios, read from the histogram."
    return Entry(
        f"mismatch/ratio_p{percent:02d}", meaning, "quantile", neutral=1, source="mismatch/log_ratio", read=read
    )


def _by(axis: str, what: str, labels: tuple[str, ...]) -> tuple[Entry, ...]:
    return (
        Entry(f"mismatch_by_{axis}/k1_*", f"k1 by {what}.", labels=labels),
        Entry(f"mismatch_by_{axis}/k3_*", f"k3 by {what}.", labels=labels),
        Entry(
            f"mismatch_by_{axis}/share_*",
            "Share of tokens in each bucket. At 0, its k1 and k3 mean nothing.",
            labels=labels,
        ),
    )


ENTRIES: tuple[Entry, ...] = (
    Entry(
        "mismatch/k1",
        "Mean of -log ratio: the bias. Truncation that is not replayed shows here, but hardly in k3.",
        healthy=(-0.01, 0.01),
    ),
    Entry(
        "mismatch/k3",
        "Mean of ratio - 1 - log ratio: the noise. It estimates KL(sampler ‖ trainer) when the supports agree.",
        healthy=(None, 0.01),
    ),
    Entry(
        "mismatch/ratio_mean",
        "Mean ratio. Below 1, the trainer has mass that the sampler cut off.",
        healthy=(0.99, 1.01),
        neutral=1,
    ),
    Entry("mismatch/chi2_token", "Mean of ratio² - 1: the variance that token weights add.", healthy=(None, 0.1)),
    Entry("mismatch/chi2_sequence", "The same for each sequence's product of ratios. It grows with length."),
    Entry(
        "mismatch/ess",
        "Effective sample size of the token ratios, as a share of the tokens.",
        "ess",
        (0.9, None),
        neutral=1,
    ),
    Entry(
        "mismatch/sequence_ess",
        "Effective sample size of the sequence ratios, as a share of the sequences.",
        "ess",
        neutral=1,
    ),
    Entry("mismatch/abs_log_ratio_mean", "Mean of the absolute log ratio.", healthy=(None, 0.1)),
    Entry("mismatch/abs_log_ratio_max", "Largest absolute log ratio, unclamped.", "max"),
    Entry("mismatch/ratio_min", "Smallest token ratio.", "min", neutral=1),
    *(_ratio_quantile(percent) for percent in (1, 10, 50, 90, 99)),
    Entry("mismatch/ratio_max", "Largest token ratio.", "max", neutral=1),
    Entry(
        "mismatch/log_ratio",
        "Counts of the token log ratios, in `reduce().histograms`.",
        "histogram",
        edges=_LOG_RATIO_EDGES,
    ),
    Entry("mismatch/beyond_2_share", "Share of tokens whose ratio is above 2 or below 1/2.", healthy=(None, 0.01)),
    Entry("mismatch/log_ppl_gap", "Trainer's log perplexity minus the sampler's, averaged over sequences."),
    Entry("mismatch/log_ppl_gap_abs", "Absolute value of that gap, averaged over sequences.", healthy=(None, 0.05)),
    Entry("mismatch/log_ppl_gap_min", "Smallest gap of any sequence.", "min"),
    Entry("mismatch/log_ppl_gap_max", "Largest gap of any sequence.", "max"),
    Entry("mismatch/ppl_ratio", "Trainer's perplexity over the sampler's, averaged over sequences.", neutral=1),
    Entry("mismatch/trainer_ppl", "Trainer's perplexity, averaged over sequences.", neutral=1),
    Entry("mismatch/sampler_ppl", "Sampler's perplexity, averaged over sequences.", neutral=1),
    Entry("mismatch/trainer_log_ppl", "Trainer's log perplexity, averaged over sequences."),
    Entry("mismatch/sampler_log_ppl", "Sampler's log perplexity, averaged over sequences."),
    Entry(
        "mismatch/support_kl",
        "Exact KL(sampler ‖ trainer), over supports whose members all have a sampler logprob.",
        healthy=(None, 0.01),
    ),
    Entry("mismatch/support_tv", "Exact total variation distance over the same supports.", healthy=(None, 0.05)),
    Entry(
        "mismatch/head_mass", "Sampler's probability inside its top-k head. Centering approximates the rest.", neutral=1
    ),
    Entry("mismatch/staleness_mean", "Weight versions between sampling a token and training on it."),
    Entry("mismatch/staleness_max", "The most such versions for any token.", "max"),
    Entry("mismatch/tokens", "Tokens that these metrics cover.", "sum"),
    Entry("mismatch/clamped_tokens", "Tokens whose log ratio was beyond ±20 and was clamped.", "sum", (None, 0)),
    Entry(
        "mismatch/unusable_tokens",
        "Unmasked tokens left out because the sampler's logprob was not finite.",
        "sum",
        (None, 0),
    ),
    *_by("position", "position in the completion", LENGTH_LABELS),
    *_by("probability", "the sampler's probability of the token", _PROBABILITY_LABELS),
    *_by("staleness", "weight versions since sampling", _STALENESS_LABELS),
)
