"""What `token_logprobs` and `linear_logprobs` return."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Members:
    """Every member of every recorded support or top-k head, flat and in recorded order. All tensors are `[M]`.

    Attributes:
        rows: The token a member belongs to, as a flat index into the tokens' shape. Ascending.
        ids: Its vocabulary id.
        logprobs: The trainer's logprob, with gradient, under the distribution that scored the row.
        sampler_logprobs: The sampler's logprob, NaN where none was recorded.
        is_sampled: Whether it is the sampled token. A head may have no such member.
        replayed: Whether its row's softmax ran over the members alone, as opposed to a head's.
        has_sampler_logprobs: Whether every member has a sampler logprob. Reading it does not wait for the device.
        shape: The `[B, C]` that `rows` index, where `score` made them. `policy_loss` refuses tensors of another.
    """

    rows: Tensor
    ids: Tensor
    logprobs: Tensor
    sampler_logprobs: Tensor
    is_sampled: Tensor
    replayed: Tensor
    has_sampler_logprobs: bool
    shape: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Logprobs:
    """Scores of sampled tokens. Every tensor has the tokens' shape.

    Attributes:
        logprobs: With gradient; fp32, or float64 for float64 inputs.
        entropy: Of the distribution that was scored. It has gradient only under `entropy_grad=True`.
        members: `None` when no row has a support or a head.
        support_sizes: How many tokens the softmax ran over; the vocabulary size where nothing restricted it.
        sampled_added: Where a rebuilt truncation would have dropped the sampled token.
        kernel_fallback: Whether this call ran on a GPU without the Triton kernels, because they are missing or failed
            their self-check.
    """

    logprobs: Tensor
    entropy: Tensor
    members: Members | None
    support_sizes: Tensor
    sampled_added: Tensor
    kernel_fallback: bool = False
