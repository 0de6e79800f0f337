"""Prompts from a data set, as token ids."""

import json
from collections.abc import Collection, Iterator
from copy import deepcopy
from typing import Any

from replay.agents.chat import Messages, Renderer
from replay.agents.player import Prompt
from replay.errors import ReplayError
from replay.values import brief, located
from trainers.config.schema import DataConfig
from trainers.data.tables import read_table


class Prompts:
    """Every row is checked when the data set is opened, and tokenised when it is used."""

    def __init__(self, name: str, split: str, config: DataConfig, tokenizer: Any) -> None:
        self._name = name
        self._config = config
        self._tokenizer = tokenizer
        self._renderer = Renderer(tokenizer, config.template_options)
        table = read_table(name, config.subset, split, config.prompt_column, config.max_record_bytes)
        columns, self._rows, self._is_arrow = table
        if len(self._rows) == 0:
            raise ReplayError(f"{name} has no rows.")
        named = [column for column in columns if column == config.prompt_column]
        named = named or [column for column in columns if column.strip().lower() == config.prompt_column.lower()]
        if len(named) != 1:
            raise ReplayError(
                f"{name} has no column {config.prompt_column!r}. Set data.prompt_column to one of: "
                f"{', '.join(columns):.500}."
            )
        self._column = named[0]
        self.columns = [column for column in columns if column != self._column]
        self._own_columns = list(self.columns)
        for index, content in enumerate(self._values(self._column)):
            self._check(index, content)
        if (path := config.answer_column) is not None:
            first = _first_key(path, self.columns, name)
            for index, value in enumerate(self._values(first)):
                with located(self._origin(index)):
                    with_answer({first: value}, path)
            self.columns += [] if "answer" in self.columns else ["answer"]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Prompt:
        row = self._rows[index]
        columns = {name: row.get(name) for name in self._own_columns}
        if self._is_arrow:
            columns = {name: _without_nulls(value, _Struct) for name, value in columns.items()}
        content = self._as_sent(row[self._column])
        with located(self._origin(index)):
            columns = with_answer(deepcopy(columns), self._config.answer_column)
            return Prompt(content, self._renderer.prompt(content), columns, self._origin(index))

    def column(self, name: str) -> Iterator[tuple[str, Any]]:
        """Each row's origin, and its value in one column."""
        return ((self._origin(index), value) for index, value in enumerate(self._values(name)))

    def _values(self, column: str) -> Iterator[Any]:
        rows: Any = self._rows
        return iter(rows[column] if self._is_arrow else (row.get(column) for row in rows))

    def _as_sent(self, content: str | Messages) -> str | Messages:
        if isinstance(content, str):
            if not self._config.chat:
                return content
            content = [{"role": "user", "content": content}]
        # Templates test for a key's presence, and would write a null out as None.
        content = _without_nulls(content, dict) if self._is_arrow else content
        messages = [{key: value for key, value in message.items() if value is not None} for message in content]
        if self._config.system_prompt is None or messages[0]["role"] == "system":
            return messages
        return [{"role": "system", "content": self._config.system_prompt}, *messages]

    def _check(self, index: int, content: Any) -> None:
        is_chat = isinstance(content, list) and all(map(_is_message, content))
        if not content or not (is_chat or isinstance(content, str)):
            raise ReplayError(
                f"{self._origin(index)}: a prompt is text or a list of messages with a role and content, "
                f"not {content!r:.80}."
            )
        if is_chat and content[-1]["role"] == "assistant":
            raise ReplayError(
                f"{self._origin(index)} ends with an assistant message, which the model would see before it replies. "
                "Drop that message, or move it to a column of its own."
            )
        if not (is_chat or self._config.chat) and self._config.system_prompt is not None:
            raise ReplayError(f"{self._origin(index)} is plain text, so data.system_prompt needs data.chat=true.")
        if (is_chat or self._config.chat) and not self._tokenizer.chat_template:
            raise ReplayError(
                f"{self._origin(index)} is a chat, but the model has no chat template. "
                "Use text prompts with data.chat=false, or an instruction-tuned model."
            )
        if not isinstance(sent := self._as_sent(content), str):
            texts, bos = [str(message.get("content")).lstrip() for message in sent], self._tokenizer.bos_token
            with located(self._origin(index)):
                if opener := next((each for each in self._renderer.openers for t in texts if t.startswith(each)), None):
                    raise ReplayError(
                        f"It starts with {'the BOS token ' * (opener == bos)}{opener}, so a chat template has been "
                        "applied to it already. Give it as plain text with data.chat=false, or give the messages alone."
                    )
                self._renderer.checked(sent)

    def _origin(self, index: int) -> str:
        return f"{self._name} row {index + 1}"


def with_answer(columns: dict[str, Any], path: str | None) -> dict[str, Any]:
    """`columns`, with the value at the dotted `path` as their `answer`. The path may lead through lists and JSON."""
    if path is None:
        return columns
    first = _first_key(path, columns, "It")
    value = columns[first]
    for key in path.removeprefix(first).split(".")[1:]:
        try:
            value = json.loads(value) if isinstance(value, str) else value
            value = value[int(key)] if isinstance(value, list) else value[key]
        except (LookupError, TypeError, ValueError):
            raise ReplayError(f"data.answer_column is {path}, but there is no {key!r} in {brief(value)}.") from None
    if value is None:
        raise ReplayError(f"It has no value at {path}, which is data.answer_column.")
    return {**columns, "answer": value}


def _first_key(path: str, columns: Collection[str], whose: str) -> str:
    """The column where `path` begins. Its own name may hold dots."""
    if fitting := [column for column in columns if f"{path}.".startswith(f"{column}.")]:
        return max(fitting, key=len)
    raise ReplayError(f"{whose} has no column for data.answer_column={path}. It has: {', '.join(columns):.500}.")


def _is_message(turn: Any) -> bool:
    """A template would render a missing content as nothing, with no error."""
    if not isinstance(turn, dict) or not turn.get("role"):
        return False
    return turn.get("content") is not None or bool(turn.get("tool_calls"))


class _Struct(dict[str, Any]):
    """Arrow cannot tell a key that a row lacked from a null that it had. So the key is absent, and reads as None."""

    def __missing__(self, key: str) -> None:
        return None


def _without_nulls(value: Any, kind: type[dict[str, Any]]) -> Any:
    if isinstance(value, dict):
        return kind({key: _without_nulls(item, kind) for key, item in value.items() if item is not None})
    return [_without_nulls(item, kind) for item in value] if isinstance(value, list) else value
