"""What an episode acts on: tools, and an environment that is a function or a class."""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from replay.agents.chat import Messages
from replay.agents.functions import Caller, UserFunction
from replay.agents.tools import Schema, Toolbox, chosen_by_row, is_text_parts, name_of, schema_of
from replay.errors import ReplayError
from replay.values import brief

_OF_A_REPLY = ("reply", "raw_reply", "messages")


class Failed(Exception):
    """The user's code raised, exited or timed out, which costs the episode and not the run."""

    def __init__(self, function: UserFunction, error: Exception) -> None:
        self.function, self.error = function, error


class World:
    """The tools and the environment of a run, checked once. `columns` are those of the data.

    A class's `reset`, `step`, `get_reward` and `close` are its hooks, and its other public methods are tools. So is a
    `step` that takes no reply or a `close` that needs an argument, as they would be in TRL.
    """

    def __init__(
        self, tools: Sequence[UserFunction] | None, environment: UserFunction | None, columns: Collection[str]
    ) -> None:
        self.environment = environment
        self.is_class = environment is not None and inspect.isclass(environment.function)
        self.hooks: dict[str, UserFunction] = {}
        self.methods: list[Schema] = []
        if environment is not None and self.is_class:
            environment.check_keywords(())
            self._read_class(environment)
        elif environment is not None:
            self.hooks["step"] = environment
        for name, hook in self.hooks.items():
            hook.check_keywords({"prompt", *columns, *(_OF_A_REPLY if name == "step" else ())})
        self.functions = {tool.name: tool.function for tool in tools or ()}
        self._listed = [schema_of(tool.function, tool.name, tool.reference) for tool in tools or ()]
        pairs = zip(tools or (), self._listed, strict=True)
        self._known = {key: schema for tool, schema in pairs for key in (tool.name, tool.reference)}
        self.has_tools = tools is not None or bool(self.methods)
        self.schemas(None)

    def schemas(self, of_row: Any) -> list[Schema]:
        """The tools that an episode is offered, given its row's `tools`."""
        own = of_row is not None and self.has_tools
        schemas = [*(chosen_by_row(of_row, self._known) if own else self._listed), *self.methods]
        if twice := [name for name, count in Counter(map(name_of, schemas)).items() if count > 1]:
            raise ReplayError(f"Two tools are called {brief(twice[0])}. Rename one.")
        return schemas

    def _read_class(self, environment: UserFunction) -> None:
        kind: Any = environment.function
        for name, _ in inspect.getmembers(kind, inspect.isfunction):
            if name.startswith("_"):
                continue
            unbound = inspect.getattr_static(kind, name)
            method = UserFunction(unbound.__get__(object(), kind), f"{environment.reference}.{name}")
            sees_replies = name == "step" and any(key in method.parameters for key in _OF_A_REPLY)
            closes = name == "close" and all(each.default is not each.empty for each in method.parameters.values())
            if name in ("reset", "get_reward") or sees_replies or closes:
                self.hooks[name] = method
                continue
            try:
                self.methods.append(schema_of(method.function, name, method.reference))
            except ReplayError as error:
                cure = "To see each reply, it takes `reply`" if name == "step" else "If it is no tool, start it with _"
                raise ReplayError(f"{error} {cure}.") from None


class Environment:
    """One episode's use of a `World`. A hook that is absent does nothing, and one that fails raises `Failed`."""

    def __init__(self, world: World, caller: Caller, row: dict[str, Any]) -> None:
        self._world, self._caller, self._row = world, caller, row
        self.instance: Any = None

    async def reset(self) -> str:
        """Make the object, and return the text that it adds to the prompt."""
        if self._world.environment is not None and self._world.is_class:
            self.instance = await self._call(self._world.environment, self._world.environment.function)
        observation = await self._hook("reset")
        if is_text_parts(observation):
            return "\n".join(part["text"] for part in observation)
        if observation is None or isinstance(observation, str):
            return observation or ""
        raise ReplayError(f"{self._world.hooks['reset'].reference} returned {brief(observation)}. Return text or None.")

    def toolbox(self, counts: Counter[str], max_characters: int) -> Toolbox:
        methods = {name: getattr(self.instance, name) for name in map(name_of, self._world.methods)}
        schemas = self._world.schemas(self._row.get("tools"))
        return Toolbox(schemas, self._world.functions | methods, self._caller, counts, max_characters)

    async def step(self, messages: Messages, raw_reply: Callable[[], str]) -> Messages | None:
        """The messages that answer the last of `messages`, or None to end the episode."""
        if "step" not in self._world.hooks:
            return None
        asked = {"raw_reply": raw_reply()} if "raw_reply" in self._world.hooks["step"].parameters else {}
        answer = await self._hook("step", reply=messages[-1]["content"], messages=list(messages), **asked)
        if answer is None:
            return None
        if isinstance(answer, str):
            return [{"role": "user", "content": answer}]
        given = answer if isinstance(answer, list) else [answer]
        if given and all(isinstance(m, dict) and "role" in m and isinstance(m.get("content"), str) for m in given):
            return given
        raise ReplayError(
            f"{self._world.hooks['step'].reference} returned {answer!r:.80}. An environment returns text, a message "
            "with a role and content, a list of such messages, or None to end the episode."
        )

    async def reward(self) -> Any:
        return await self._hook("get_reward")

    async def close(self) -> None:
        """A failure here does not cost the episode."""
        try:
            if self.instance is not None:
                await self._hook("close")
        except Failed as failure:
            failure.function.warn(f"raised {failure.error!r}", "Such episodes are kept.")

    async def _hook(self, name: str, **keywords: Any) -> Any:
        if (hook := self._world.hooks.get(name)) is None:
            return None
        bound = UserFunction(getattr(self.instance, name), hook.reference) if self._world.is_class else hook
        return await self._call(hook, bound.given(self._row | keywords))

    async def _call(self, function: UserFunction, call: Callable[[], Any]) -> Any:
        if isinstance(result := await self._caller(call), Exception):
            raise Failed(function, result)
        return result
