"""Keys reported by `score`."""

from replay.metrics.entry import Entry

_NONE = (None, 0.0)

ENTRIES: tuple[Entry, ...] = (
    Entry("policy/entropy", "Entropy of the distribution that was scored, in nats per token."),
    Entry("support/replayed_share", "Share of tokens whose softmax ran over the recorded support."),
    Entry("support/rebuilt_share", "Share of tokens whose truncation was rebuilt from the trainer's logits."),
    Entry(
        "support/unmatched_share",
        "Share of tokens sampled under truncation but scored over the full vocabulary. Their ratios are biased low.",
        healthy=_NONE,
    ),
    Entry(
        "support/sampled_added_share",
        "Share of rebuilt supports that lacked the sampled token, which was then added.",
        healthy=(None, 0.02),
    ),
    Entry(
        "support/single_share",
        "Share of tokens with a support of one. They have ratio 1 and no gradient, so they dilute every mean.",
    ),
    Entry("support/size", "Mean size of the replayed and rebuilt supports."),
    Entry("support/size_max", "Size of the largest replayed or rebuilt support.", "max"),
    Entry(
        "fallback/inexact_logprob_share",
        "Share of tokens whose sampler logprob leaves out temperature, truncation or penalties that shaped the draw.",
        healthy=_NONE,
    ),
    Entry(
        "fallback/unusable_logprobs",
        "Tokens masked out because the sampler's logprob was null, NaN, infinite or -9999.",
        "sum",
        healthy=_NONE,
    ),
    Entry("fallback/padded_layout", "1 if the model failed the check for packing, so batches were padded.", "max"),
    Entry("fallback/unseen_routers", "1 if routers could not be intercepted, so `routing/` is missing.", "max"),
    Entry("fallback/own_head", "1 if the model's head could not be replaced, so it computed every logit.", "max"),
    Entry(
        "fallback/torch_kernels", "1 if a GPU ran without the Triton kernels: missing, or failed their check.", "max"
    ),
)
