"""An episode that an agent plays through the endpoint: its requests become turns, each recorded once."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

from replay.agents import wire
from replay.agents.chat import Messages
from replay.agents.conversation import Conversation, Draft
from replay.agents.driver import Driver
from replay.agents.wire import ChatRequest, Refusal
from replay.errors import ReplayError, warn_once
from replay.rollouts import Experience, Sampling
from replay.samplers import derive_seed

COUNTED = ("tool_calls", "malformed_calls", "overridden_settings", "repeated_requests")


class Terms(NamedTuple):
    """How an episode is sampled. A request may change any setting whose name is not `imposed`."""

    model: str
    sampling: Sampling
    imposed: Collection[str]
    max_new_tokens: int
    stop: Collection[str] = ()


class _Drawn(NamedTuple):
    draft: Draft
    turn: Experience
    reply: dict[str, Any]
    body: dict[str, Any]


@dataclass(eq=False)
class _Attempt:
    """A turn that is being drawn or waits to be fetched. Once it is delivered, only its `body` is kept."""

    drawing: asyncio.Task[_Drawn] | None
    body: dict[str, Any] | None = None
    waiting: int = 0


class Session:
    """A reply joins the `conversation` when it is delivered. One that no client stayed for is never trained on.

    Attributes:
        failure: The sampler's last error, which is no fault of the agent's.
    """

    def __init__(self, driver: Driver, conversation: Conversation, terms: Terms, counts: Counter[str]) -> None:
        self.conversation, self.terms = conversation, terms
        self.failure: ReplayError | None = None
        self.last_used = time.monotonic()
        self._driver, self._chat, self._counts = driver, conversation.chat, counts
        self._attempts: dict[bytes, list[_Attempt]] = {}
        self._is_closed = False

    async def answer(self, request: ChatRequest, fingerprint: bytes, is_retry: bool) -> dict[str, Any]:
        """The reply's body. A request that repeats an abandoned one, or says that it is a retry, gets that one's."""
        alike = self._attempts.setdefault(fingerprint, [])
        earlier = [each for each in alike if each.drawing and not each.waiting] or (alike if is_retry else [])
        self._counts["repeated_requests"] += bool(earlier)
        attempt = earlier[-1] if earlier else _Attempt(asyncio.create_task(self._draw(request)))
        if not earlier:
            alike.append(attempt)
        if (drawing := attempt.drawing) is not None:
            attempt.waiting += 1
            try:
                await asyncio.wait([drawing])  # It goes on if this client leaves, since a retry may follow.
            finally:
                attempt.waiting, self.last_used = attempt.waiting - 1, time.monotonic()
            if self._is_closed:
                raise Refusal(400, "The episode ended while this reply was being sampled.")
            if drawing.exception() is not None and attempt in alike:
                alike.remove(attempt)
            draft, turn, reply, body = drawing.result()
            if attempt.body is None:
                self.conversation.add(draft, turn, reply)
                self._counts["tool_calls"] += len(reply.get("tool_calls", ()))
                attempt.drawing, attempt.body = None, body
        assert attempt.body is not None
        return attempt.body

    @property
    def is_waiting(self) -> bool:
        return any(attempt.waiting for alike in self._attempts.values() for attempt in alike)

    def close(self) -> None:
        """Give up the replies that have not been delivered."""
        self._is_closed = True
        for drawing in (each.drawing for alike in self._attempts.values() for each in alike if each.drawing):
            if not drawing.cancel() and not drawing.cancelled():
                drawing.exception()  # asyncio would print one that nobody has fetched.

    def transcript(self) -> dict[str, Messages]:
        return {"messages": self.conversation.opening, "completion": self.conversation.completion}

    async def _draw(self, request: ChatRequest) -> _Drawn:
        chat, conversation, tools = self._chat, self.conversation, request.tools
        messages = request.conversation()
        if "developer" not in str(chat.tokenizer.chat_template):  # OpenAI's newer name for the role
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        try:
            settings = self._settings(request)
            if tools:
                chat.require_tools()
            prompt = await asyncio.to_thread(conversation.prompt, messages, tools)  # A long one takes seconds.
            self._check_fits(prompt)
            draft = conversation.draft(prompt, messages, tools, **settings)
        except (ReplayError, RecursionError) as error:
            raise Refusal(400, str(error)) from None
        try:
            turn = await self._driver.sample(draft.request, conversation.seed)
        except ReplayError as error:
            self.failure = error
            raise Refusal(502, str(error)) from None
        if turn is None:
            raise Refusal(503, "The sampler lost this reply. Send the request again.")
        reply, logprobs = self._reply(turn, request), None
        if request.logprobs:
            texts = map(chat.raw_text, turn.tokens[turn.prompt_length :, None])
            logprobs = list(zip(texts, turn.logprobs.nan_to_num(-9999.0).tolist(), strict=True))
        counts = turn.prompt_length, turn.completion_length
        body = wire.completion(self.terms.model, reply, turn.finish_reason == "length", counts, logprobs)
        return _Drawn(draft, turn, reply, body)

    def _settings(self, request: ChatRequest) -> dict[str, Any]:
        terms, chat = self.terms, self._chat
        asked = request.model_dump(include={"seed", *(each.name for each in fields(Sampling))}, exclude_unset=True)
        asked["logit_bias"] = {int(token): bias for token, bias in request.logit_bias.items()}
        if max(asked["logit_bias"], default=0) >= len(chat.tokenizer):
            raise Refusal(400, f"logit_bias names a token beyond the model's {len(chat.tokenizer)}.", "logit_bias")
        if not request.chat_template_kwargs.items() <= chat.template_options.items():
            cure = "Set them there: data.template_options, or --template-options for replay record."
            raise Refusal(400, f"chat_template_kwargs differ from the run's. {cure}", "chat_template_kwargs")
        for name in [name for name in asked if name in terms.imposed]:
            if asked.pop(name) != getattr(terms.sampling, name, None):
                self._counts["overridden_settings"] += 1
                warn_once(f"An agent asked for its own {name}. The run's setting is used, and recorded.")
        seed = asked.pop("seed", None)
        if (sampling := replace(terms.sampling, **asked)).greedy and not terms.sampling.greedy:
            warn_once("An agent asked for temperature 0, and greedy replies teach nothing. --temperature overrides it.")
        chat.check_stop(request.stop_strings)
        limit = min(filter(None, (request.max_completion_tokens, request.max_tokens, terms.max_new_tokens)))
        return {
            "sampling": sampling,
            "seed": seed,
            "max_new_tokens": limit,
            "stop": [*terms.stop, *request.stop_strings],
        }

    def _check_fits(self, prompt: list[int]) -> None:
        if (limit := self._driver.sampler.context_length) and len(prompt) >= limit:
            self.conversation.is_cut_off = True
            message = f"This model's maximum context length is {limit} tokens, and the messages have {len(prompt)}."
            raise Refusal(400, message, "messages", "context_length_exceeded")

    def _reply(self, turn: Experience, request: ChatRequest) -> dict[str, Any]:
        """The message as the agent is given it. The tokens stay as they were sampled."""
        tools = request.tools if request.tool_choice == "auto" else None
        seed = derive_seed(self.conversation.seed, self.conversation.turns, len(turn.tokens))
        reply, fault = self._chat.parser.parsed(turn, tools, seed)
        if fault:
            self._counts.update(["tool_calls", "malformed_calls"])
        for text in request.stop_strings:  # OpenAI leaves it out.
            reply["content"] = reply["content"].partition(text)[0]
        if not request.parallel_tool_calls and "tool_calls" in reply:
            reply["tool_calls"] = reply["tool_calls"][:1]
        return reply
