"""Get experiences from a sampler or a rollout function, and show them to TRL in its own form."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from replay.errors import ReplayError
from replay.integrations.trl.generation import unrecorded
from replay.rollouts import Experience, Sampling, WeightSpan
from replay.samplers import Request, derive_seed

_TRL_KEYS = ("prompt_ids", "completion_ids", "logprobs")
_RECORDED_KEYS = ("routed_experts", "support", "sampling", "logprob_kind", "weight_versions")


class RolloutFunction:
    """TRL's `rollout_func`. It keeps what TRL's batches have no place for.

    Attributes:
        experiences: Those of the last call, one per prompt.
        masks: Which of their completion tokens TRL's loss trains on.
        lost: Which of them stand in for a sample that the source did not deliver.
        must_push: The policy may have changed without a step, so the sampler's version proves nothing.
    """

    def __init__(self, rollout_func: Callable[..., Any] | None, sampler: Any) -> None:
        if rollout_func is not None and sampler is not None:
            raise ReplayError("Pass either sampler or rollout_func, not both.")
        self.sampler = sampler
        self.experiences: list[Experience] = []
        self.masks: list[list[int]] = []
        self.lost: list[bool] = []
        self.must_push = True
        self._rollout_func = rollout_func

    def __call__(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        columns: Mapping[str, Any] = {}
        results = self._sample(prompts, trainer) if self._rollout_func is None else self._rollout_func(prompts, trainer)
        if isinstance(results, Mapping):
            columns, results = results, _from_columns(results, len(prompts), trainer.args)
        _check_results(results, len(prompts))
        filler = _filler(trainer.eos_token_ids[0], trainer.state.global_step)
        self.experiences = [each if each is not None and each.completion_length else filler for each in results]
        self.lost = [each is filler for each in self.experiences]
        self.masks = [each.action_mask.long().tolist() for each in self.experiences]
        if columns:  # TRL's loss also trains on a token that has no logprob
            given = columns.get("env_mask", [[1] * len(mask) for mask in self.masks])
            self.masks = [[0] if lost else list(map(int, mask)) for mask, lost in zip(given, self.lost, strict=True)]
        has_logprobs = not columns or columns["logprobs"] is not None
        return {key: value for key, value in columns.items() if key not in _RECORDED_KEYS} | {
            "prompt_ids": [each.tokens[: each.prompt_length].tolist() for each in self.experiences],
            "completion_ids": [each.tokens[each.prompt_length :].tolist() for each in self.experiences],
            "logprobs": [each.logprobs.tolist() for each in self.experiences] if has_logprobs else None,
            "env_mask": self.masks,
        }

    def next_turn(self, prompt_ids: list[list[int]], trainer: Any, turn: int) -> list[Experience]:
        """The sampler's replies to tool results. One that is lost ends its episode there."""
        replies = zip(prompt_ids, self._draw(prompt_ids, trainer, turn), strict=True)
        return [unrecorded(prompt, []) if reply is None else reply for prompt, reply in replies]

    def _sample(self, prompts: list[Any], trainer: Any) -> list[Experience | None]:
        if trainer.args.max_completion_length is None:
            raise ReplayError("With a sampler, set max_completion_length.")
        prompt_ids, images, *_ = trainer._tokenize_prompts(prompts)  # TRL 1.20 returns a third value
        if images is not None:
            raise ReplayError("Samplers take text only. For images, return experiences from a rollout_func.")
        if self.must_push or self.sampler.version != trainer.state.global_step:
            self.sampler.push(trainer.model, trainer.state.global_step)
            self.must_push = False
        return self._draw(prompt_ids, trainer)

    def _draw(self, prompt_ids: list[list[int]], trainer: Any, *turn: int) -> list[Experience | None]:
        args = trainer.args
        # Seeds that depend on nothing but the place in the run give a resumed run the same samples.
        place = args.seed, trainer._step, trainer.model.training, trainer.accelerator.process_index, *turn
        settings = {"sampling": _sampling(args), "max_new_tokens": args.max_completion_length}
        return self.sampler.generate(
            [Request(prompt=ids, seed=derive_seed(*place, index), **settings) for index, ids in enumerate(prompt_ids)]
        )


def _sampling(args: Any) -> Sampling:
    return Sampling(
        args.temperature, args.top_k, args.top_p, min_p=args.min_p or 0.0, repetition_penalty=args.repetition_penalty
    )


def _filler(token: int, step: int) -> Experience:
    """Keeps TRL's groups whole. It carries no loss."""
    return Experience(
        tokens=torch.tensor([token, token]),
        prompt_length=1,
        logprobs=torch.zeros(1),
        action_mask=torch.tensor([False]),
        sampling=Sampling(1.0),
        weight_versions=(WeightSpan(str(step), 0, 1),),
    )


def _from_columns(columns: Mapping[str, Any], size: int, args: Any) -> list[Experience]:
    for key in (*_TRL_KEYS, *(key for key in (*_RECORDED_KEYS, "env_mask") if key in columns)):
        column = columns.get(key, "")
        if key == "logprobs" and column is None:
            continue
        if not isinstance(column, Sequence) or isinstance(column, str) or len(column) != size:
            raise ReplayError(f"rollout_func must return {key!r} as a list with one entry for each of {size} prompts.")
    return [_from_row(columns, index, _sampling(args)) for index in range(size)]


def _from_row(columns: Mapping[str, Any], index: int, sampling: Sampling) -> Experience:
    prompt, completion = columns["prompt_ids"][index], columns["completion_ids"][index]
    logprobs: Any = [None] * len(completion) if columns["logprobs"] is None else columns["logprobs"][index]
    fields: dict[str, Any] = {"tokens": [*map(int, prompt), *map(int, completion)], "sampling": sampling}
    fields |= {key: columns[key][index] for key in _RECORDED_KEYS if key in columns}
    if "env_mask" in columns:
        fields["action_mask"] = columns["env_mask"][index]
    return Experience(prompt_length=len(prompt), logprobs=logprobs, origin=f"rollout_func, sample {index}", **fields)


def _check_results(results: Any, size: int) -> None:
    if not isinstance(results, Sequence) or not all(each is None or isinstance(each, Experience) for each in results):
        raise ReplayError("rollout_func must return a flat list of replay.Experience, or TRL's dict of lists.")
    if len(results) != size:
        raise ReplayError(
            f"Got {len(results)} rollouts for {size} prompts. TRL has already repeated each prompt num_generations "
            "times, so return exactly one for each, or None for one that was lost."
        )
