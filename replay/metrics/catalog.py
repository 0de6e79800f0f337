"""Every key that the toolkit reports. The docs and the dashboards are generated from here."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any, Literal

Reduction = Literal["mean", "sum", "max", "min", "ess", "histogram", "quantile", "table", "derived"]

# Where each bucket after the first begins.
LENGTH_STARTS = (16, 64, 256, 1024, 4096)
PROBABILITY_STARTS = (0.01, 0.1, 0.5, 0.9)
STALENESS_STARTS = (1, 2, 4, 8)

_LENGTH_LABELS = ("0000-0015", "0016-0063", "0064-0255", "0256-1023", "1024-4095", "4096-up")
_PROBABILITY_LABELS = ("00-01pct", "01-10pct", "10-50pct", "50-90pct", "90-100pct")
_STALENESS_LABELS = ("0", "1", "2-3", "4-7", "8-up")

# Four bins per power of two, from 2**-16 up to the clamp at 20, on either side of one bin around 0.
LOG_RATIO_SIZES = [2.0 ** (i // 4 - 16) * (1 + i % 4 / 4) for i in range(82)]
_LOG_RATIO_EDGES = (*(-size for size in reversed(LOG_RATIO_SIZES)), *LOG_RATIO_SIZES)
_NONE = (None, 0.0)  # the healthy range of what should never happen


@dataclass(frozen=True)
class Histogram:
    """`counts[i]` values fell between `edges[i]` and `edges[i + 1]`."""

    edges: tuple[float, ...]
    counts: tuple[float, ...]

    def quantile(self, share: float) -> float:
        """Interpolates linearly inside the bin that holds the quantile. An empty histogram gives 0."""
        remaining = share * sum(self.counts)
        for low, high, count in zip(self.edges, self.edges[1:], self.counts, strict=False):
            if count and remaining <= count:
                return low + (high - low) * remaining / count
            remaining -= count
        return 0.0


@dataclass(frozen=True)
class Entry:
    """One key of the registry, or a family of keys when `key` holds a `*`."""

    key: str  # `section/name`; a `*` stands for a bucket's label, a layer's number or a name that the user chose
    meaning: str  # for the docs and the dashboards
    reduction: Reduction = "mean"  # how micro-batches and ranks combine
    healthy: tuple[float | None, float | None] = (None, None)  # inclusive bounds; outside them a run deserves a look
    neutral: float = 0.0  # reported when nothing was measured
    labels: tuple[str, ...] = ()  # what replaces the `*` for each bucket; 00, 01, ... without them
    edges: tuple[float, ...] = ()  # of a histogram's bins
    source: str | None = None  # the histogram or table that a `quantile` or `derived` value is read from
    read: Callable[[Any], float] | None = None  # turns that `Histogram`, or the table's rows, into the value

    def is_healthy(self, value: float) -> bool:
        low, high = self.healthy
        return (low is None or value >= low) and (high is None or value <= high)

    def bucket_key(self, index: int) -> str:
        return self.key.replace("*", self.labels[index] if self.labels else f"{index:02d}")


def _ratio_quantile(percent: int) -> Entry:
    def read(histogram: Histogram) -> float:
        return math.exp(histogram.quantile(percent / 100))

    key, meaning = f"mismatch/ratio_p{percent:02d}", f"Percentile {percent} of the token ratios, from the histogram."
    return Entry(key, meaning, "quantile", neutral=1, source="mismatch/log_ratio", read=read)


def _by(axis: str, what: str, labels: tuple[str, ...]) -> tuple[Entry, ...]:
    return (
        Entry(f"mismatch_by_{axis}/k1_*", f"k1 by {what}.", labels=labels),
        Entry(f"mismatch_by_{axis}/k3_*", f"k3 by {what}.", labels=labels),
        Entry(f"mismatch_by_{axis}/share_*", "Share of tokens. At 0, k1 and k3 mean nothing.", labels=labels),
    )


def _max_load(counts: list[list[float]]) -> float:
    loads = [max(layer) * len(layer) / sum(layer) for layer in counts if any(layer)]
    return sum(loads) / len(loads) if loads else 1.0


def _unused_share(counts: list[list[float]]) -> float:
    experts = [count for layer in counts if any(layer) for count in layer]
    return experts.count(0) / len(experts) if experts else 0.0


ENTRIES: tuple[Entry, ...] = (
    # The sampler against the trainer. The ratio is the trainer's probability over the sampler's.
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
    Entry("mismatch/ess", "Effective sample size of the token ratios, per token.", "ess", (0.9, None), neutral=1),
    Entry("mismatch/sequence_ess", "Effective sample size of the sequence ratios, per sequence.", "ess", neutral=1),
    Entry("mismatch/abs_log_ratio_mean", "Mean of the absolute log ratio.", healthy=(None, 0.1)),
    Entry("mismatch/abs_log_ratio_max", "Largest absolute log ratio, unclamped.", "max"),
    Entry("mismatch/ratio_min", "Smallest token ratio.", "min", neutral=1),
    *(_ratio_quantile(percent) for percent in (1, 10, 50, 90, 99)),
    Entry("mismatch/ratio_max", "Largest token ratio.", "max", neutral=1),
    Entry("mismatch/log_ratio", "Token log ratios, in `reduce().histograms`.", "histogram", edges=_LOG_RATIO_EDGES),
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
    Entry("mismatch/support_kl", "Exact KL(sampler ‖ trainer) over fully recorded supports.", healthy=(None, 0.01)),
    Entry("mismatch/support_tv", "Exact total variation distance over the same supports.", healthy=(None, 0.05)),
    Entry("mismatch/head_mass", "Sampler's mass in its top logprobs. Centering approximates the rest.", neutral=1),
    Entry("mismatch/staleness_mean", "Weight versions between sampling a token and training on it."),
    Entry("mismatch/staleness_max", "The most such versions for any token.", "max"),
    Entry("mismatch/tokens", "Tokens that these metrics cover.", "sum"),
    Entry("mismatch/clamped_tokens", "Tokens whose log ratio was beyond ±20 and was clamped.", "sum", _NONE),
    Entry("mismatch/unusable_tokens", "Tokens left out for a sampler logprob that is not finite.", "sum", _NONE),
    *_by("position", "position in the completion", _LENGTH_LABELS),
    *_by("probability", "the sampler's probability of the token", _PROBABILITY_LABELS),
    *_by("staleness", "weight versions since sampling", _STALENESS_LABELS),
    # Keys reported by `score`.
    Entry("policy/entropy", "Entropy of the distribution that was scored, in nats per token."),
    Entry("support/replayed_share", "Share of tokens whose softmax ran over the recorded support."),
    Entry("support/rebuilt_share", "Share of tokens whose truncation was rebuilt from the trainer's logits."),
    Entry(
        "support/unmatched_share",
        "Share of tokens sampled under truncation but scored over the full vocabulary. Their ratios are biased low.",
        healthy=_NONE,
    ),
    Entry("support/sampled_added_share", "Share of rebuilt supports that had to add the token.", healthy=(None, 0.02)),
    Entry("support/single_share", "Share of tokens with a support of one: ratio 1, no gradient. They dilute means."),
    Entry("support/size", "Mean size of the replayed and rebuilt supports."),
    Entry("support/size_max", "Size of the largest replayed or rebuilt support.", "max"),
    Entry(
        "fallback/inexact_logprob_share",
        "Share of tokens whose sampler logprob leaves out temperature, truncation or penalties that shaped the draw.",
        healthy=_NONE,
    ),
    Entry("fallback/unusable_logprobs", "Tokens masked for a null, NaN, infinite or -9999 logprob.", "sum", _NONE),
    Entry("fallback/padded_layout", "1 if the model failed the check for packing, so batches were padded.", "max"),
    Entry("fallback/unseen_routers", "1 if routers could not be intercepted, so `routing/` is missing.", "max"),
    Entry("fallback/own_head", "1 if the model's head could not be replaced, so it computed every logit.", "max"),
    Entry("fallback/torch_kernels", "1 if a GPU's Triton kernels were missing or failed their check.", "max"),
    # Keys reported by forcing or recording routes.
    Entry("routing/replayed_share", "Share of (token, MoE layer) pairs whose experts were forced to the record."),
    Entry("routing/disagreement", "Share of forced pairs whose router prefers other experts.", healthy=(None, 0.5)),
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
    # Keys that say what the loss did.
    Entry("loss/total", "The step's loss. If sequences were counted but never scored, the loss over the others."),
    Entry("loss/clip_share", "Share of tokens that the objective clipped or dropped.", healthy=(None, 0.2)),
    Entry("loss/clip_positive_share", "Share of tokens clipped with a positive advantage."),
    Entry("loss/clip_negative_share", "Share of tokens clipped with a negative advantage, dual clip included."),
    Entry("loss/anchor_k1", "Mean of -log r: how far the policy is from the objective's anchor."),
    Entry("loss/clamped_tokens", "Tokens with no gradient because log r was beyond ±20.", "sum", _NONE),
    Entry(
        "loss/reference_kl",
        "Token mean of the recipe's estimate of KL to the reference (k3 if it has none). It is one of the next two.",
    ),
    Entry("loss/reference_kl_support", "That KL within each replayed support. It misses the mass outside."),
    Entry("loss/reference_kl_vocabulary", "That KL with both models normalised over the whole vocabulary."),
    Entry("loss/centering_abs_mean", "Mean size of the score-centering term, before the advantage."),
    Entry("loss/uncentered_share", "Share of tokens that centering skipped for want of members.", healthy=_NONE),
    Entry("weight/mean", "Token mean of the importance weight, before normalisation.", healthy=(0.5, 2), neutral=1),
    Entry("weight/min", "Smallest weight.", "min", neutral=1),
    Entry("weight/max", "Largest weight.", "max", neutral=1),
    Entry("weight/ess", "Effective sample size of the weights, per token.", "ess", (0.5, None), neutral=1),
    Entry("weight/lowered_share", "Share of tokens whose weight is below their ratio: truncated or masked."),
    Entry("weight/raised_share", "Share of tokens whose weight is above their ratio."),
    Entry(
        "weight/lost_by_length_*",
        "1 minus the mean weight after rejection, by sequence length. Sequence weights fade on long completions.",
        labels=_LENGTH_LABELS,
    ),
    Entry("rejected/token_share", "Share of tokens that any rule rejected.", healthy=(None, 0.2)),
    Entry("rejected/sequence_share", "Share of sequences with at least one rejected token."),
    Entry("rejected/by_*", "Share of tokens that one rule rejected, whatever the others said."),
    Entry("discarded/objective", "Share of the signal that the objective's clip or gate removed.", healthy=(None, 0.2)),
    Entry("discarded/weight", "Share of the signal removed by truncating or masking the weight.", healthy=(None, 0.2)),
    Entry("discarded/rejection", "Share of the signal on rejected tokens.", healthy=(None, 0.2)),
    Entry("discarded/by_*", "Share of the signal on the tokens that one rule rejected."),
    # Keys reported by the trainer and its samplers.
    Entry("reward/mean", "Reward of the step's samples, before any group is resampled, masked or left out."),
    Entry("reward/min", "The lowest of those rewards.", "min"),
    Entry("reward/max", "The highest of those rewards.", "max"),
    Entry("reward/equal_groups", "Share of groups whose rewards are all equal, and so teach nothing."),
    Entry("reward/failed_batches", "Calls on a whole batch that failed, and were repeated by sample.", "sum", _NONE),
    Entry("reward/function/*", "What one reward function returned, before its weight."),
    Entry("reward/logged/*", "What a reward function passed to `log_metric`."),
    Entry("reward/dropped_samples", "Samples dropped for want of a finite reward.", "sum", _NONE),
    Entry("eval/reward", "Reward on the held-out prompts. Only at steps with an evaluation."),
    Entry("eval/length", "Sampled tokens in a held-out episode."),
    Entry("eval/pass@*", "Chance that one of k held-out episodes of a prompt reaches `evaluation.pass_reward`."),
    Entry("eval/function/*", "What one reward function returned on the held-out prompts, before its weight."),
    Entry("eval/logged/*", "What a reward function passed to `log_metric` on the held-out prompts."),
    Entry("eval/turns", "Replies in a held-out episode."),
    Entry("eval/truncated", "Share of held-out episodes that the length limit cut off."),
    Entry("eval/dropped_samples", "Held-out samples that were lost or got no reward.", "sum", _NONE),
    Entry("rollout/length", "Sampled tokens in an episode."),
    Entry("rollout/turns", "Replies in an episode."),
    Entry("rollout/truncated", "Share of episodes that the length limit cut off."),
    Entry("rollout/resampled_groups", "Groups with equal rewards that were replaced.", "sum"),
    Entry("rollout/environment_failures", "Episodes dropped as the environment or the agent raised.", "sum", _NONE),
    Entry("rollout/prefix_breaks", "Turns that began a new sequence, since their prompt continued none.", "sum"),
    Entry("rollout/tool_calls", "Tool calls that the model made, whatever came of them.", "sum"),
    Entry("rollout/tool_errors", "Calls in which the tool raised, as it does on wrong arguments.", "sum"),
    Entry("rollout/tool_timeouts", "Calls that outlasted `rollout.environment_timeout`.", "sum", _NONE),
    Entry("rollout/unknown_tools", "Calls of a tool that was not offered.", "sum"),
    Entry("rollout/malformed_calls", "Replies whose tool calls could not be read.", "sum"),
    Entry("rollout/cut_results", "Results that were cut to `rollout.max_result_characters`.", "sum"),
    Entry("rollout/overridden_settings", "Sampling settings of an agent's that the run's replaced.", "sum"),
    Entry("rollout/repeated_requests", "An agent's retries, which were answered without sampling again.", "sum"),
    Entry("sampler/tokens", "Completion tokens drawn for the step.", "sum"),
    Entry("sampler/failed_samples", "Samples lost for good, after all retries.", "sum", _NONE),
    Entry("sampler/aborted_samples", "Attempts that the engine aborted. They are tried again.", "sum", _NONE),
    Entry("sampler/retries", "Requests that were sent again.", "sum"),
    Entry("sampler/servers", "Servers that the latest push reached.", "min"),
    Entry("sampler/pushed_bytes", "Bytes of weights that the latest push sent to each server.", "max"),
    Entry("sampler/finished_groups", "Groups that wait for a later step, on the continuous schedule.", "sum"),
    Entry("sampler/running_groups", "Groups that are being sampled as a step begins, on that schedule.", "sum"),
    Entry(
        "check/wrong_route_sequences",
        "Sequences whose routes proved unrelated to their tokens, among the most suspect of the step.",
        "max",
        healthy=(None, 0),
    ),
    Entry("check/gap", "Mean absolute logprob gap at equal weights in the latest check, with no token above 2."),
    Entry("batch/tokens", "The step's tokens that carry loss. The denominators count all of them.", "max"),
    Entry("batch/scored_share", "Share of those that the model ran on, which is what its metrics cover.", "max"),
    Entry("batch/skipped_sequences", "Sequences that were not run, because they cannot change the gradient.", "max"),
    Entry("train/grad_norm", "Norm of the gradient before clipping, over the updates that were applied."),
    Entry("train/learning_rate", "Of the step's updates.", "max"),
    Entry("train/updates", "Optimiser updates applied in the step.", "max"),
    Entry("train/skipped_updates", "Updates skipped because the gradient was not finite.", "max", _NONE),
    Entry("train/load_balancing_loss", "The routers' load-balancing loss before its coefficient, when that is set."),
    Entry("time/rollouts", "Seconds that the trainer waited for the push, the check and the rollouts.", "max"),
    Entry("time/push", "Seconds that the latest push to servers took.", "max"),
    Entry("time/stragglers", "Of time/rollouts, the wait for groups that would otherwise grow too old.", "max"),
    Entry("time/step", "Seconds for the step, without evaluation and saving.", "max"),
    Entry("time/tokens_per_gpu_second", "Tokens trained on, prompts included, for each GPU and second of learning."),
    Entry("time/tflops_per_gpu", "The model's TFLOP/s on each GPU while learning, without padding or recomputation."),
    Entry("time/mfu", "That as a share of the GPU's peak. Only in bf16, and on a GPU whose peak is known."),
    Entry("time/peak_memory_gb", "Most memory allocated on any GPU so far. On a CPU, that of any process.", "max"),
    Entry(
        "time/busiest_expert_rank", "Tokens of the busiest rank of `parallel.experts` over the mean. 1 is even.", "max"
    ),
    Entry("time/learning_share", "Share of the time since the step before that went on passes and updates."),
    Entry("time/waiting_share", "Share of that time spent sampling, or waiting for samples."),
    Entry("time/pushing_share", "Share of that time spent pushing weights and checking them."),
    Entry("time/saving_share", "Share of that time in which the previous step's checkpoint held up the loop."),
)
REGISTRY: dict[str, Entry] = {entry.key: entry for entry in ENTRIES}


@lru_cache(maxsize=4096)
def describe(key: str) -> Entry | None:
    """The entry of a reported key, such as `mismatch/k1` or `routing/disagreement/layer_03`."""
    if key in REGISTRY:
        return REGISTRY[key]
    families = [entry for entry in ENTRIES if "*" in entry.key and fnmatchcase(key, entry.key)]
    return max(families, key=lambda entry: len(entry.key), default=None)
