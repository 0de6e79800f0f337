"""Plain functions as tools: their schemas for the chat template, and their calls' outcomes as messages."""

import json
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from replay.agents.chat import Messages
from replay.agents.functions import Caller, TimedOut
from replay.errors import ReplayError
from replay.values import brief

Schema = dict[str, Any]

COUNTED = ("tool_calls", "tool_errors", "tool_timeouts", "unknown_tools", "malformed_calls", "cut_results")


def schema_of(function: Callable[..., Any], name: str, reference: str) -> Schema:
    from transformers.utils import get_json_schema

    try:
        schema = get_json_schema(function)
    except Exception as error:  # transformers has two types of its own, and reading type hints may raise anything.
        raise ReplayError(
            f"{reference} cannot be shown to the model as a tool: {error}\n"
            "A tool needs type hints, and a docstring that has a line for each parameter under `Args:`."
        ) from None
    return {**schema, "function": {**schema["function"], "name": name}}


def name_of(schema: Schema) -> str:
    return schema["function"]["name"]


def chosen_by_row(listed: Any, known: Mapping[str, Schema]) -> list[Schema]:
    """The tools in a row's `tools` column: names or references in `known`, or JSON schemas. A row imports nothing."""
    try:
        entries = json.loads(listed) if isinstance(listed, str) else listed
    except ValueError:
        entries = None
    if not isinstance(entries, list):
        raise ReplayError(f"Its tools are {brief(listed)}. Give a list of names or of JSON schemas.")
    schemas = []
    for entry in entries:
        function = entry.get("function", entry) if isinstance(entry, dict) else None
        if isinstance(entry, str) and entry in known:
            schemas.append(known[entry])
        elif isinstance(function, dict) and isinstance(function.get("name"), str):
            schemas.append({"type": "function", "function": function})
        else:
            raise ReplayError(
                f"It has the tool {brief(entry)}, which is neither a JSON schema with a name nor one of rollout.tools. "
                "Data is never imported, so list each function there too."
            )
    return schemas


class Toolbox:
    """The tools of one episode. Whatever goes wrong with a call is told to the model, and added to `counts`."""

    def __init__(
        self,
        schemas: list[Schema],
        functions: Mapping[str, Callable[..., Any]],
        caller: Caller,
        counts: Counter[str],
        max_characters: int,
    ) -> None:
        self.schemas = schemas
        self._names: Collection[str] = list(map(name_of, schemas))
        self._functions, self._caller, self._counts, self._max_characters = functions, caller, counts, max_characters

    def can_answer(self, calls: Messages) -> bool:
        """False if a row offered one of these tools by its schema alone."""
        return all(name in self._functions or name not in self._names for name in map(name_of, calls))

    async def answer(self, calls: Messages) -> Messages:
        """One message for each call. They run in order, since one may depend on what another changed."""
        return [
            {"role": "tool", "name": name_of(call), "tool_call_id": call["id"], "content": await self._result(call)}
            for call in calls
        ]

    def refuse(self, fault: str) -> Messages:
        self._counts.update(["tool_calls", "malformed_calls"])
        content = f"Error: the tool call could not be read. {fault.removeprefix('Error: ')}"
        return [{"role": "tool", "name": "unknown", "tool_call_id": "000000000", "content": content}]

    async def _result(self, call: dict[str, Any]) -> str:
        name = name_of(call)
        self._counts["tool_calls"] += 1
        if name not in self._names:
            self._counts["unknown_tools"] += 1
            return f"Error: there is no tool {name!r:.80}. The tools are: {', '.join(self._names)}."
        # The call stays in the conversation, so the tool gets a copy to change.
        result = await self._caller(partial(self._functions[name], **deepcopy(call["function"]["arguments"])))
        if isinstance(result, TimedOut):
            self._counts["tool_timeouts"] += 1
            return f"Error: {name} did not answer in time."
        try:
            text = _as_text(result)
        except Exception as error:  # An object's own `__str__`, or an integer with too many digits.
            text = _as_text(result := error)
        self._counts["tool_errors"] += isinstance(result, Exception)
        if len(text) <= self._max_characters:
            return text
        self._counts["cut_results"] += 1
        return f"{text[: self._max_characters]}\n[{len(text) - self._max_characters} more characters were cut]"


def _as_text(result: Any) -> str:
    if isinstance(result, Exception):
        return f"Error: {type(result).__name__}: {result}"
    if is_text_parts(result):
        return "\n".join(part["text"] for part in result)
    return json.dumps(result, ensure_ascii=False, default=str) if isinstance(result, dict | list) else str(result)


def is_text_parts(value: Any) -> bool:
    """Whether `value` is content in the form `[{"type": "text", "text": ...}]`."""
    parts = value if isinstance(value, list) else []
    return bool(parts) and all(isinstance(part, dict) and part.keys() == {"type", "text"} for part in parts)
