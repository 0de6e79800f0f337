"""Play prompts out against a sampler, for one turn or for several with an environment."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import replay
from replay.errors import ReplayError
from replay.metrics import Metrics
from replay.rollouts import Experience, Sampling
from replay.rollouts.experience import with_labels
from replay.samplers import Request, Sampler, derive_seed
from replay.values import located
from trainers.config.schema import Config
from trainers.data.chat import Messages, Renderer, as_text
from trainers.data.functions import UserFunction
from trainers.data.prompts import Prompt
from trainers.data.rewards import Episode

_DROPPED = "Such episodes are dropped; rollout/environment_failures counts them."


@dataclass
class _Dialogue:
    prompt: Prompt
    seed: int
    tokens: list[int]
    turns: list[Experience] = field(default_factory=list)
    messages: Messages = field(default_factory=list)
    lost: bool = False

    @property
    def history(self) -> Messages:
        start = self.prompt.content
        return [*([{"role": "user", "content": start}] if isinstance(start, str) else start), *self.messages]


class Player:
    """Turns are joined by token ids. Sampled text is decoded for the environment, but never encoded again."""

    def __init__(
        self, config: Config, sampler: Sampler, tokenizer: Any, stop_tokens: Collection[int], columns: Collection[str]
    ) -> None:
        self._config = config
        self._sampler = sampler
        self._tokenizer = tokenizer
        self._renderer = Renderer(tokenizer, config.data.template_options)
        self._stop_tokens = stop_tokens
        name, timeout = config.rollout.environment, config.rollout.environment_timeout
        self._environment = UserFunction(name, "rollout.environment", timeout) if name else None
        if self._environment is not None:
            self._environment.check_keywords({"reply", "messages", *columns})

    def play(self, starts: Sequence[tuple[Prompt, int]], sampling: Sampling) -> tuple[list[Episode | None], Metrics]:
        """An episode for each prompt and seed, or `None` where the sampler or the environment failed."""
        dialogues = [_Dialogue(prompt, seed, prompt.tokens) for prompt, seed in starts]
        active, failures = self._reply(dialogues, sampling), 0
        for _ in range(self._config.rollout.max_turns - 1):
            if self._environment is None or not active:
                break
            answered = self._answer(self._environment, active)
            failures += sum(dialogue.lost for dialogue in active)
            active = self._reply(answered, sampling)
        turns = [len(dialogue.turns) for dialogue in dialogues if not dialogue.lost]
        metrics = Metrics.mean("rollout/turns", sum(turns), len(turns))
        metrics += Metrics.sum("rollout/environment_failures", failures)
        return [None if dialogue.lost else _finish(dialogue) for dialogue in dialogues], metrics

    def _reply(self, dialogues: list[_Dialogue], sampling: Sampling) -> list[_Dialogue]:
        """Sample one turn of each dialogue, and return those that can go on."""
        requests = [
            Request(
                prompt=dialogue.tokens,
                sampling=sampling,
                max_new_tokens=self._config.rollout.max_new_tokens,
                seed=derive_seed(dialogue.seed, len(dialogue.turns)),
                routes_from=len(dialogue.turns[-1].tokens) - 1 if dialogue.turns else 0,
            )
            for dialogue in dialogues
        ]
        for dialogue, turn in zip(dialogues, self._sampler.generate(requests), strict=True):
            if turn is None:
                dialogue.lost = True
                continue
            text = as_text(self._tokenizer, turn.tokens[turn.prompt_length :])
            dialogue.turns.append(turn)
            dialogue.messages.append({"role": "assistant", "content": text})
        return [each for each in dialogues if not each.lost and each.turns[-1].finish_reason != "length"]

    def _answer(self, environment: UserFunction, dialogues: list[_Dialogue]) -> list[_Dialogue]:
        """Show the environment each reply, and return the dialogues that it continued and that still fit."""
        calls = [
            {**dialogue.prompt.columns, "reply": dialogue.messages[-1]["content"], "messages": dialogue.history}
            for dialogue in dialogues
        ]
        answered = []
        for dialogue, answer in zip(dialogues, environment.call_each(calls), strict=True):
            if isinstance(answer, Exception):
                dialogue.lost = True
                environment.warn(f"raised {answer!r}", _DROPPED)
            elif answer is not None:
                messages = _as_messages(answer, environment)
                tokens = dialogue.turns[-1].tokens.tolist() + self._bridge(dialogue, messages)
                if len(tokens) < (self._sampler.context_length or math.inf):
                    dialogue.tokens, dialogue.messages = tokens, dialogue.messages + messages
                    answered.append(dialogue)
                else:
                    dialogue.turns[-1] = with_labels(dialogue.turns[-1], finish_reason="length")
        return answered

    def _bridge(self, dialogue: _Dialogue, messages: Messages) -> list[int]:
        """The tokens between the last sampled one and the start of the next reply."""
        if isinstance(dialogue.prompt.content, str):
            return self._renderer.continuation("".join(each["content"] for each in messages))
        last = int(dialogue.turns[-1].tokens[-1])
        with located(f"The environment's answer to {dialogue.prompt.origin}"):
            return self._renderer.after_reply(dialogue.history[:-1], messages, last, self._stop_tokens)


def _as_messages(answer: Any, environment: UserFunction) -> Messages:
    if isinstance(answer, str):
        return [{"role": "user", "content": answer}]
    messages = answer if isinstance(answer, list) else [answer]
    if messages and all(isinstance(m, dict) and "role" in m and isinstance(m.get("content"), str) for m in messages):
        return messages
    raise ReplayError(
        f"{environment.reference} returned {answer!r:.80}. An environment returns text, a message with a role and "
        "content, a list of such messages, or None to end the episode."
    )


def _finish(dialogue: _Dialogue) -> Episode:
    prompt = dialogue.prompt
    experience = dialogue.turns[0] if len(dialogue.turns) == 1 else replay.join(dialogue.turns)
    is_plain = isinstance(prompt.content, str)
    completion = "".join(message["content"] for message in dialogue.messages) if is_plain else dialogue.messages
    return Episode(with_labels(experience, origin=prompt.origin), prompt.content, completion, prompt.columns)
