"""Read verl's batches. Its default trainer holds every field jagged; the older one pads all but the model's inputs."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from verl.utils import tensordict_utils

from replay.errors import ReplayError
from replay.rollouts import Experience, Sampling
from replay.rollouts.routes import NOT_RECORDED
from replay.rollouts.tensors import from_sequence
from replay.routing import Routers

RECORD_ROUTES = "Set actor_rollout_ref.rollout.enable_rollout_routing_replay=True."
RECORD_LOGPROBS = "Set actor_rollout_ref.rollout.calculate_log_probs=True."


def per_response(data: Any, key: str) -> Tensor:
    """[B, C], padded on the right."""
    return pad_sequence(list(data[key].unbind()), batch_first=True) if data[key].is_nested else data[key]


def sampler_logprobs(data: Any) -> Tensor | None:
    return per_response(data, "rollout_log_probs") if "rollout_log_probs" in data else None


def skips_old_pass(data: Any) -> bool:
    """In verl's bypass mode, the sampler's logprobs stand in for the old policy's."""
    sampler = sampler_logprobs(data)
    return sampler is not None and torch.equal(sampler, per_response(data, "old_log_probs"))


def recorded_routes(data: Any, routers: Routers) -> tuple[list[Tensor], list[Tensor]]:
    """Each sample's routes [T, L, K], and which of its T positions lead up to a token that carries loss."""
    if "routed_experts" not in data:
        raise ReplayError(
            f"The model has experts, but the batch has no routes to replay. {RECORD_ROUTES} To train without them, "
            "add +actor_rollout_ref.actor.fsdp_config.router_replay.mode=disabled."
        )
    routes, used = [], []
    for sample in _samples(data):
        assert sample.routed_experts is not None
        aligned = routers.align(sample.routed_experts, str(sample.origin))
        routes.append(F.pad(aligned, (0, 0, 0, 0, 0, 1), value=NOT_RECORDED))
        trained = sample.action_mask.nonzero()
        used.append(torch.arange(len(sample.tokens)) < (sample.prompt_length + trained.max() if len(trained) else 0))
    return routes, used


def as_experiences(data: Any) -> list[Experience]:
    """The samples that carry loss, which leaves out verl's fillers, with all that the batch says about them."""
    if "rollout_log_probs" not in data:
        raise ReplayError(f"Saved rollouts need the sampler's logprobs. {RECORD_LOGPROBS}")
    temperatures = torch.as_tensor(data["temperature"], dtype=torch.float64).expand(len(data)).tolist()
    logprobs = {"logprobs": per_response(data, "rollout_log_probs")}
    if not skips_old_pass(data):
        logprobs["trainer_logprobs"] = per_response(data, "old_log_probs")
    fields: dict[str, Any] = {"sampling": list(map(Sampling, temperatures)), "logprob_kind": ["processed"] * len(data)}
    if "rm_scores" in data:
        fields["reward"] = per_response(data, "rm_scores").sum(dim=1).tolist()
    if "uid" in data:
        fields["group"] = list(map(str, tensordict_utils.get(data, "uid")))
    if "multi_modal_inputs" in data:
        fields["multi_modal_inputs"] = list(map(_media, tensordict_utils.get(data, "multi_modal_inputs")))
    return [each for each in _samples(data, logprobs, fields) if each.action_mask.any()]


def _samples(
    data: Any, logprobs: dict[str, Tensor] | None = None, fields: dict[str, Any] | None = None
) -> Iterator[Experience]:
    """`from_sequence` on each row, with its part of the [B, C] `logprobs` and its entry in each of `fields`."""
    mask = per_response(data, "loss_mask").bool()
    columns = {"sampled": mask} | (logprobs or {"logprobs": torch.zeros(mask.shape)})
    routes = data["routed_experts"].unbind() if "routed_experts" in data else None
    for row, (tokens, start) in enumerate(zip(data["input_ids"].unbind(), _prompt_lengths(data), strict=True)):
        if routes is not None and mask[row].any() and not routes[row].any():
            raise ReplayError(f"A sample's routes are all zeros, so the engine captured nothing. {RECORD_ROUTES}")
        whole: dict[str, Any] = {
            name: F.pad(values[row, : len(tokens) - start], (start, 0)).numpy(force=True)
            for name, values in columns.items()
        }
        yield from_sequence(
            tokens.numpy(force=True),
            prompt_length=start,
            routes=None if routes is None else routes[row][:-1].numpy(force=True),
            origin=f"Row {row} of verl's batch",
            **whole,
            **{name: values[row] for name, values in (fields or {}).items()},
        )


def _media(inputs: Any) -> dict[str, Tensor] | None:
    """verl adds `images_seqlens` to the processor's output, for counting FLOPs."""
    return {name: value for name, value in (inputs or {}).items() if name != "images_seqlens"} or None


def _prompt_lengths(data: Any) -> list[int]:
    prompts = data["prompts"]
    if prompts.is_nested:
        return prompts.offsets().diff().tolist()
    return data["attention_mask"][:, : prompts.shape[1]].sum(dim=1).tolist()
