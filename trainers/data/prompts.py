"""Prompts from a data set, as token ids."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from replay.errors import ReplayError
from trainers.config.schema import DataConfig
from trainers.data.base import Messages

_READERS = {".json": "from_json", ".jsonl": "from_json", ".csv": "from_csv", ".parquet": "from_parquet"}


@dataclass(frozen=True)
class Prompt:
    content: str | Messages
    tokens: list[int]
    columns: dict[str, Any]
    origin: str


class Prompts:
    """Every row is checked when the data set is opened, and tokenised when it is used."""

    def __init__(self, name: str, split: str, config: DataConfig, tokenizer: Any) -> None:
        self._name = name
        self._config = config
        self._tokenizer = tokenizer
        self._rows = _open_dataset(name, config.subset, split)
        if config.prompt_column not in self._rows.column_names:
            raise ReplayError(
                f"{name} has no column {config.prompt_column!r}. Set data.prompt_column to one of: "
                f"{', '.join(self._rows.column_names)}."
            )
        if len(self._rows) == 0:
            raise ReplayError(f"{name} has no rows.")
        for index, content in enumerate(self._rows[config.prompt_column]):
            self._check(index, content)
        self.columns = [column for column in self._rows.column_names if column != config.prompt_column]

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Prompt:
        columns = dict(self._rows[index])
        content = self._as_sent(columns.pop(self._config.prompt_column))
        if isinstance(content, str):
            tokens = self._tokenizer.encode(content)
        else:
            text = render_chat(self._tokenizer, content, self._config)
            tokens = self._tokenizer.encode(text, add_special_tokens=False)
        return Prompt(content, tokens, columns, self._origin(index))

    def _as_sent(self, content: str | Messages) -> str | Messages:
        if isinstance(content, str):
            if not self._config.chat:
                return content
            content = [{"role": "user", "content": content}]
        # Arrow gives every message the keys that any message has, and templates test for a key's presence.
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

    def _origin(self, index: int) -> str:
        return f"{self._name} row {index + 1}"


def as_text(tokenizer: Any, tokens: Tensor) -> str:
    """What the model wrote, with no spaces tidied away."""
    return tokenizer.decode(tokens.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False)


def render_chat(tokenizer: Any, messages: Messages, config: DataConfig) -> str:
    """The conversation as text, up to where the model's next reply starts."""
    from jinja2 import TemplateError

    try:
        return tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True, **config.template_options
        )
    except (TemplateError, TypeError) as error:
        roles = ", ".join(message["role"] for message in messages)
        raise ReplayError(f"The model's chat template refuses a conversation of {roles}: {error}") from None


def check_prompt_file(name: str) -> None:
    """Passes whatever may be a folder or a hub name."""
    path = Path(name)
    if (_reader(path) or path.is_absolute()) and not path.exists():
        raise ReplayError(f"There is no file {name}. Check data.prompts and evaluation.prompts.")
    if path.is_file() and not _reader(path):
        raise ReplayError(f"Cannot tell the format of {name}. A file of prompts ends in one of {', '.join(_READERS)}.")
    if path.is_file() and not path.stat().st_size:
        raise ReplayError(f"{name} has no rows.")


def _is_message(turn: Any) -> bool:
    """A template would render a missing content as nothing, with no error."""
    if not isinstance(turn, dict) or not turn.get("role"):
        return False
    return turn.get("content") is not None or bool(turn.get("tool_calls"))


def _reader(path: Path) -> str | None:
    return next((_READERS[suffix] for suffix in path.suffixes[-2:] if suffix in _READERS), None)


def _open_dataset(name: str, subset: str | None, split: str) -> Any:
    import datasets

    check_prompt_file(name)
    path = Path(name)
    reader = _reader(path)
    try:
        if reader and path.is_file():
            return getattr(datasets.Dataset, reader)(str(path))
        if (path / "dataset_dict.json").exists():
            return datasets.load_from_disk(str(path))[split]
        if (path / "state.json").exists():
            return datasets.load_from_disk(str(path))
        return datasets.load_dataset(name, subset, split=split)
    except Exception as error:  # datasets raises many types for a bad name or file, and wraps the telling one.
        raise ReplayError(f"Cannot open the prompts {name} (split {split}): {error.__cause__ or error!r}") from None
