"""Keys reported by the trainer and its samplers."""

from replay.metrics.entry import Entry

_NONE = (None, 0)

ENTRIES: tuple[Entry, ...] = (
    Entry("reward/mean", "Reward of the step's samples, before any group is resampled, masked or left out."),
    Entry("reward/min", "The lowest of those rewards.", "min"),
    Entry("reward/max", "The highest of those rewards.", "max"),
    Entry("reward/equal_groups", "Share of groups whose rewards are all equal, and so teach nothing."),
    Entry("reward/function/*", "What one reward function returned, before its weight."),
    Entry("reward/logged/*", "What a reward function passed to `log_metric`."),
    Entry("reward/dropped_samples", "Samples dropped for want of a finite reward.", "sum", _NONE),
    Entry("eval/reward", "Reward on the held-out prompts. Only at steps with an evaluation."),
    Entry("eval/length", "Sampled tokens in a held-out episode."),
    Entry("eval/dropped_samples", "Held-out samples that were lost or got no reward.", "sum", _NONE),
    Entry("rollout/length", "Sampled tokens in an episode."),
    Entry("rollout/turns", "Replies in an episode."),
    Entry("rollout/truncated", "Share of episodes that the length limit cut off."),
    Entry("rollout/resampled_groups", "Groups with equal rewards that were replaced.", "sum"),
    Entry("rollout/environment_failures", "Episodes dropped because the environment raised.", "sum", _NONE),
    Entry("sampler/tokens", "Completion tokens drawn for the step.", "sum"),
    Entry("sampler/failed_samples", "Samples lost for good, after all retries.", "sum", _NONE),
    Entry("sampler/aborted_samples", "Attempts that the engine aborted. They are tried again.", "sum", _NONE),
    Entry("sampler/retries", "Requests that were sent again.", "sum"),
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
    Entry("time/step", "Seconds for the step, without evaluation and saving.", "max"),
)
