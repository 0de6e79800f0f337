"""Plays prompts out against a sampler. Each episode runs by itself, so one that waits holds up no other."""

import asyncio
import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

from replay.agents import tools
from replay.agents.chat import Messages
from replay.agents.conversation import Chat, Conversation
from replay.agents.driver import Driver
from replay.agents.environments import Environment, Failed, World
from replay.agents.functions import Caller, UserFunction
from replay.errors import ReplayError, warn_once
from replay.metrics import Metrics
from replay.rollouts import Episode, Experience, Sampling
from replay.values import located

_DROPPED = "Such episodes are dropped; rollout/environment_failures counts them."


@dataclass(frozen=True)
class Prompt:
    """A row of the data. `tokens` are those of `content`, without tools."""

    content: str | Messages
    tokens: list[int]
    columns: dict[str, Any]
    origin: str

    @property
    def messages(self) -> Messages:
        return [{"role": "user", "content": self.content}] if isinstance(self.content, str) else self.content


@dataclass(frozen=True)
class Played:
    """An episode with the text that a reward reads: plain strings, or chat messages.

    `own_reward` is what the environment's `get_reward` or the agent returned.
    """

    episode: Episode
    prompt: str | Messages
    completion: str | Messages
    columns: dict[str, Any]
    environment: Any = None
    own_reward: Any = None

    @property
    def experience(self) -> Experience:
        """The episode's last sequence."""
        return self.episode.experiences[-1]


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The `rollout` settings of the same names. `setup` is called on each thread that runs the user's code."""

    max_new_tokens: int
    max_turns: int
    environment_timeout: float | None
    max_result_characters: int
    stop: Sequence[str] = ()
    setup: Callable[[], object] = lambda: None


class Player(ABC):
    """Any number of threads may call `play` at once."""

    rewarder: UserFunction | None = None
    """The environment or the agent, if it gives each episode an `own_reward`."""
    has_objects = False
    """Whether each episode has an `environment` object."""

    def __init__(self, driver: Driver, chat: Chat, rules: Rules, counted: Sequence[str]) -> None:
        self._driver, self._chat, self._rules = driver, chat, rules
        self._counted = ("environment_failures", "prefix_breaks", *counted)

    def play(
        self, starts: Sequence[tuple[Prompt, int]], sampling: Sampling, section: str = "rollout"
    ) -> tuple[list[Played | None], Metrics]:
        """An episode for each prompt and seed, or `None` where the sampler or the user's code failed.

        `section` starts the metrics' keys. Evaluation reports only the turns.
        """
        counts: Counter[str] = Counter()
        played = self._driver.run(self._play_all(starts, sampling, counts))
        turns = Metrics.mean(f"{section}/turns", counts["turns"], sum(each is not None for each in played))
        counted = self._counted if section == "rollout" else ()
        return played, sum((Metrics.sum(f"rollout/{name}", counts[name]) for name in counted), turns)

    def close(self) -> None:
        """End the episodes that are under way. Any thread may call this."""
        self._driver.close()

    @abstractmethod
    async def _episode(
        self, prompt: Prompt, conversation: Conversation, sampling: Sampling, caller: Caller, counts: Counter[str]
    ) -> Played | None: ...

    async def _play_all(
        self, starts: Sequence[tuple[Prompt, int]], sampling: Sampling, counts: Counter[str]
    ) -> list[Played | None]:
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(self._play(prompt, seed, sampling, counts)) for prompt, seed in starts]
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None
        return [task.result() for task in tasks]

    async def _play(self, prompt: Prompt, seed: int, sampling: Sampling, counts: Counter[str]) -> Played | None:
        rules, conversation = self._rules, Conversation(self._chat, seed)
        elsewhere = self._driver.call if self._driver.pace == "lockstep" else None
        caller = Caller(rules.environment_timeout, rules.setup, elsewhere)
        try:
            async with self._driver.playing():
                played = await self._episode(prompt, conversation, sampling, caller, counts)
        except Failed as failure:
            counts["environment_failures"] += 1
            failure.function.warn(f"raised {failure.error!r}", _DROPPED)
            return None
        finally:
            caller.release()
        if played is not None:
            counts.update(turns=conversation.turns, prefix_breaks=len(played.episode.experiences) - 1)
        return played


class TurnPlayer(Player):
    """Samples a reply, lets the tools or the environment answer it, and goes on until neither does."""

    def __init__(self, driver: Driver, chat: Chat, rules: Rules, world: World) -> None:
        super().__init__(driver, chat, rules, tools.COUNTED if world.has_tools else ())
        self._world, self.has_objects = world, world.is_class
        self._has_warned = False
        if world.has_tools:
            chat.require_tools()
        if "get_reward" in world.hooks:
            self.rewarder = world.environment

    async def _episode(
        self, prompt: Prompt, conversation: Conversation, sampling: Sampling, caller: Caller, counts: Counter[str]
    ) -> Played | None:
        row = {**prompt.columns, "prompt": prompt.content}
        # A group's episodes share the row, and an object may keep and change what it is given.
        environment = Environment(self._world, caller, deepcopy(row) if self._world.is_class else row)
        try:
            observation = await environment.reset()
            toolbox = environment.toolbox(counts, self._rules.max_result_characters)
            with located(prompt.origin):
                prompt = self._as_shown(prompt, observation, toolbox.schemas)
            if not await self._converse(prompt, conversation, sampling, environment, toolbox):
                return None
            reward = await environment.reward()
        finally:
            await _despite_cancellation(environment.close())
        episode, messages = conversation.episode(origin=prompt.origin), conversation.completion
        completion = "".join(each["content"] for each in messages) if isinstance(prompt.content, str) else messages
        return Played(episode, prompt.content, completion, prompt.columns, environment.instance, reward)

    def _as_shown(self, prompt: Prompt, observation: str, schemas: list[tools.Schema]) -> Prompt:
        """The prompt with the text from `reset`, and with the tools in its tokens."""
        content = prompt.content
        if isinstance(content, str) and (schemas or self._chat.history == "render"):
            raise ReplayError("It is plain text, and tools and rollout.history=render need a chat. Set data.chat=true.")
        if not (observation or schemas):
            return prompt
        if isinstance(content, str):
            content += observation
        elif observation:
            text = content[-1]["content"]
            longer = text + observation if isinstance(text, str) else [*text, {"type": "text", "text": observation}]
            content = [*content[:-1], {**content[-1], "content": longer}]
        return Prompt(content, self._chat.renderer.prompt(content, schemas), prompt.columns, prompt.origin)

    async def _converse(
        self,
        prompt: Prompt,
        conversation: Conversation,
        sampling: Sampling,
        environment: Environment,
        toolbox: tools.Toolbox,
    ) -> bool:
        """Take the turns. False if the sampler lost one."""
        chat, rules, schemas = self._chat, self._rules, toolbox.schemas
        settings: dict[str, Any] = {"sampling": sampling, "max_new_tokens": rules.max_new_tokens, "stop": rules.stop}
        tokens, messages = prompt.tokens, prompt.messages
        while True:
            draft = conversation.draft(tokens, messages, schemas, **settings)
            if (turn := await self._driver.sample(draft.request, conversation.seed)) is None:
                return False
            parses = schemas or chat.history == "render"
            reply = chat.parser.parsed(turn, schemas, draft.request.seed) if parses else chat.parser.plain(turn)
            conversation.add(draft, turn, reply.message)

            calls, is_cut = reply.message.get("tool_calls"), turn.finish_reason == "length"
            is_last = is_cut or conversation.turns == rules.max_turns
            uses_tools = bool(reply.fault or (calls and not is_cut and toolbox.can_answer(calls)))
            added: Messages | None
            if uses_tools:
                added = toolbox.refuse(reply.fault) if reply.fault else await toolbox.answer(calls or [])
            else:
                raw_reply = partial(chat.raw_text, turn.tokens[turn.prompt_length :])
                added = await self._step(environment, conversation.latest, raw_reply, is_last)
            if added is None or is_last:
                return True

            messages = conversation.latest + added
            if (following := self._next_prompt(prompt, conversation, added, schemas, uses_tools)) is None:
                return True
            if len(tokens := following) >= (self._driver.sampler.context_length or math.inf):
                conversation.is_cut_off = True
                return True

    async def _step(
        self, environment: Environment, messages: Messages, raw_reply: Callable[[], str], is_last: bool
    ) -> Messages | None:
        try:
            return await environment.step(messages, raw_reply)
        except Failed as failure:
            if self._world.is_class or not is_last:
                raise
            # A function has no state to spoil, and its answer to the last reply is never used.
            failure.function.warn(f"raised {failure.error!r} on an episode's last reply", "Such episodes are kept.")
            return None

    def _next_prompt(
        self, prompt: Prompt, conversation: Conversation, added: Messages, schemas: list[tools.Schema], uses_tools: bool
    ) -> list[int] | None:
        try:
            with located(f"The environment's answer to {prompt.origin}"):
                if isinstance(prompt.content, str):
                    return conversation.continuation("".join(each["content"] for each in added))
                return conversation.prompt(conversation.latest + added, schemas)
        except ReplayError as error:
            if not uses_tools:
                raise
            # The template passed `require_tools`, so the fault is the model's: two calls where it allows one, say.
            if not self._has_warned:  # The message names the roles, which differ from episode to episode.
                warn_once(f"An episode ended at its tool calls, and rollout/truncated counts it. {error}")
            self._has_warned = True
            conversation.is_cut_off = True
            return None


async def _despite_cancellation(work: Any) -> None:
    """Await `work` to its end, and only then give way to a cancellation that came meanwhile."""
    task = asyncio.ensure_future(work)
    try:
        await asyncio.shield(task)
    except asyncio.CancelledError:
        await task
        raise
