"""One episode's turns: which tokens the model is given for some messages, and how its replies become sequences."""

import hashlib
import json
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from replay.agents.chat import ASK, Messages, Renderer, Tools
from replay.agents.replies import ReplyParser
from replay.errors import ReplayError
from replay.rollouts import Episode, Experience, Sampling
from replay.rollouts.episodes import add_turn, continued
from replay.rollouts.experience import with_labels
from replay.samplers import Request, derive_seed

History = Literal["append", "render"]


class Chat:
    """How a model is talked to. Every episode of a run shares it.

    With `history="append"`, a prompt is the earlier tokens as they were sampled, and then those of the new messages.
    With "render", it is what the chat template makes of the whole conversation, as it would be in deployment.
    """

    def __init__(
        self,
        tokenizer: Any,
        stop_tokens: Collection[int],
        *,
        template_options: dict[str, Any] | None = None,
        response_template: str | dict[str, Any] | None = None,
        history: History = "append",
    ) -> None:
        self.tokenizer, self.stop_tokens, self.history = tokenizer, stop_tokens, history
        self.template_options = template_options or {}
        self.renderer = Renderer(tokenizer, self.template_options)
        self.parser = ReplyParser(tokenizer, response_template, stop_tokens)
        self._takes_tools = False

    def require_tools(self) -> None:
        """Refuse a model that cannot be shown tools and their results, or whose calls cannot be read."""
        if not self._takes_tools:
            self.renderer.require_tools()
            self.parser.require_template(self.renderer.prompt([ASK]))
            self._takes_tools = True

    def check_stop(self, strings: Sequence[str]) -> None:
        """Refuse a stop string that could never match, unless the token that it spells ends a reply anyway."""
        for number, token in self.tokenizer.added_tokens_decoder.items() if strings else ():
            if token.special and number not in self.stop_tokens and any(str(token) in text for text in strings):
                raise ReplayError(
                    f"A stop string holds the special token {token}, and samplers match text without those. Add its "
                    f"id, {number}, to eos_token_id in the model's generation_config.json."
                )

    def raw_text(self, tokens: Tensor) -> str:
        """With the special tokens."""
        return self.tokenizer.decode(tokens.tolist(), clean_up_tokenization_spaces=False)


class Draft(NamedTuple):
    """A turn that has yet to be sampled. `base` is the sequence that it continues."""

    request: Request
    base: Experience | None
    messages: Messages
    tools: Tools


class _Turn(NamedTuple):
    """Where a reply lies. A sequence only ever grows, so that stays true."""

    sequence: int
    start: int
    end: int


class Conversation:
    """The turns may branch, as when an agent retries or starts a sub-agent. Each sampled token is trained once."""

    def __init__(self, chat: Chat, seed: int) -> None:
        self.seed = seed
        self.turns = 0
        self.opening: Messages = []  # the first turn's messages
        self.latest: Messages = []  # the last turn's, with its reply
        self.is_cut_off = False  # whether the prompt after that did not fit
        self.chat = chat
        self._sequences: list[Experience] = []
        self._by_history: dict[bytes, _Turn] = {}
        self._by_reply: dict[bytes, _Turn] = {}
        self._as_recorded: dict[Sampling, Sampling | None] = {}  # A sampler records greedy as top-1, for one.
        self._drafts = 0
        self._affinity: int | None = None

    @property
    def completion(self) -> Messages:
        """The latest messages, but for those that the episode began with."""
        same = (_gist(first) == _gist(last) for first, last in zip(self.opening, self.latest[:-1], strict=False))
        return self.latest[[*same, False].index(False) :]

    def prompt(self, messages: Messages, tools: Tools) -> list[int]:
        """The tokens from which to sample the reply to `messages`."""
        chat, histories = self.chat, _histories(messages, tools)
        known = max((count for count, history in enumerate(histories) if history in self._by_history), default=0)
        if chat.history == "render" or not known:
            return chat.renderer.prompt(self._with_calls_shown(messages), tools)
        turn, (*history, reply) = self._by_history[histories[known]], messages[:known]
        tokens = self._sequences[turn.sequence].tokens[: turn.end].tolist()
        added, calls = self._with_calls_shown(messages[known:]), reply.get("tool_calls") or ()
        return tokens + chat.renderer.after_reply(history, added, tokens[-1], chat.stop_tokens, calls, tools)

    def continuation(self, text: str) -> list[int]:
        """All tokens so far, and then those of `text`, for an episode that is no chat."""
        return self._sequences[-1].tokens.tolist() + self.chat.renderer.continuation(text)

    def draft(
        self,
        prompt: list[int],
        messages: Messages,
        tools: Tools,
        *,
        sampling: Sampling,
        max_new_tokens: int,
        stop: Sequence[str],
        seed: int | None = None,
    ) -> Draft:
        base = None
        if sampling in self._as_recorded:
            base = continued(self._sequences, torch.tensor(prompt), self._as_recorded[sampling])
        if self._affinity is None:
            self._affinity = hash(tuple(prompt))
        request = Request(
            prompt=prompt,
            sampling=sampling,
            max_new_tokens=max_new_tokens,
            seed=derive_seed(self.seed, self._drafts) if seed is None else derive_seed(seed),
            routes_from=0 if base is None else len(base.tokens) - 1,
            stop=stop,
            group=self._affinity,
        )
        self._drafts += 1
        return Draft(request, base, messages, tools)

    def add(self, draft: Draft, turn: Experience, reply: dict[str, Any]) -> None:
        place = _Turn(add_turn(self._sequences, turn, draft.base), turn.prompt_length, len(turn.tokens))
        self.opening, self.latest = self.opening or draft.messages, [*draft.messages, reply]
        self._by_history[_histories(self.latest, draft.tools)[-1]] = self._by_reply[_gist(reply)] = place
        self._as_recorded[draft.request.sampling] = turn.sampling
        self.turns, self.is_cut_off = self.turns + 1, False

    def episode(self, name: str | None = None, **labels: Any) -> Episode:
        """The turns so far, with `labels` on each sequence. Without a `name`, only several sequences get an id."""
        sequences = [with_labels(sequence, **labels) for sequence in self._sequences]
        if self.is_cut_off:
            sequences[-1] = with_labels(sequences[-1], finish_reason="length")
        name = name or (f"{self.seed:x}" if len(sequences) > 1 else None)
        return Episode(name, labels.get("group"), labels.get("reward"), sequences)

    def _with_calls_shown(self, messages: Messages) -> Messages:
        """Granite's template drops `tool_calls`. For such a template, a reply with calls is the text that it was."""
        if not any(message.get("tool_calls") for message in messages) or self.chat.renderer.shows_calls:
            return messages

        def as_written(message: dict[str, Any]) -> dict[str, Any]:
            if not message.get("tool_calls") or (turn := self._by_reply.get(_gist(message))) is None:
                return message
            tokens = self._sequences[turn.sequence].tokens[turn.start : turn.end]
            is_closed = int(tokens[-1]) in self.chat.stop_tokens
            return {"role": "assistant", "content": self.chat.raw_text(tokens[:-1] if is_closed else tokens)}

        return list(map(as_written, messages))


def _histories(messages: Messages, tools: Tools) -> list[bytes]:
    """A digest of the tools and the first n messages, for each n from 0."""
    start = _digest(tools or None)
    return list(accumulate(map(_gist, messages), lambda so_far, gist: _digest((so_far + gist).hex()), initial=start))


def _gist(message: dict[str, Any]) -> bytes:
    """What stays of a reply when an agent sends it back: not its reasoning, its calls' ids or the space around it."""
    content = message.get("content") or ""
    text = "\n".join(str(part.get("text", part)) for part in content) if isinstance(content, list) else str(content)
    calls = (call.get("function", call) for call in message.get("tool_calls") or ())
    called = [(call.get("name"), call.get("arguments")) for call in calls]
    return _digest([message["role"], text.strip() if message["role"] == "assistant" else text, called])


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True, default=str).encode(), digest_size=16).digest()
