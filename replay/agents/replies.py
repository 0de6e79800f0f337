"""Reads a sampled turn as a chat message, with its reasoning and its tool calls."""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from replay.agents.chat import ASK, Tools, as_text
from replay.errors import ReplayError
from replay.rollouts import Experience
from replay.samplers import derive_seed

# Enough of a prompt to hold the opening of the assistant's message, which is all that the parser reads of it.
_PREFIX_TOKENS = 256
_QWEN_FIELDS = {
    "content": {"close": ["<|im_end|>", "<|endoftext|>"], "repeats": True, "join": ""},
    "reasoning_content": {"open": "<think>", "close": "</think>"},
}

# For checkpoints that ship none: the texts by which the chat template is known, and the response template.
RESPONSE_TEMPLATES: dict[str, tuple[tuple[str, ...], dict[str, Any]]] = {
    "granite": (
        ("<|start_of_role|>", "<|tool_call|>"),
        {
            "start_anchor": "<|end_of_role|>",
            "fields": {
                "content": {"close": "<|end_of_text|>"},
                "tool_calls": {
                    "open": ["<|tool_call|>", "<tool_call>"],  # 3.1 often spells out the second
                    "close": "<|end_of_text|>",
                    "content": "json",
                    "transform_each": True,
                    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
                },
            },
        },
    ),
    "qwen": (
        ("<|im_start|>", "<tool_call>", "<args-json-object>"),
        {
            "start_anchor": "<|im_start|>assistant\n",
            "fields": {
                **_QWEN_FIELDS,
                "tool_calls": {
                    "open": "<tool_call>",
                    "close": "</tool_call>",
                    "repeats": True,
                    "content": "json",
                    "transform": {"type": "function", "function": "{content}"},
                },
            },
        },
    ),
    "qwen_xml": (
        ("<|im_start|>", "<tool_call>", "<function=", "<parameter="),
        {
            "start_anchor": "<|im_start|>assistant\n",
            "fields": {
                **_QWEN_FIELDS,
                "tool_calls": {
                    # Without a name it still opens, so that the call counts as malformed and not as text.
                    "open_pattern": r"<tool_call>\s*(?:<function=)?(?P<name>(?<==)[^>\n]+|)",
                    "close": "</tool_call>",
                    "repeats": True,
                    "content": "xml-inline",
                    # One line break on each side is the format's. Any other space is the value's, as in code.
                    "content_args": {
                        "tag_pattern": r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>",
                        "value_parser": {"name": "text", "args": {"strip": False}},
                    },
                    "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
                },
            },
        },
    ),
}


class Reply(NamedTuple):
    """`message` is in the form that chat templates take. `fault` says why its tool calls could not be read."""

    message: dict[str, Any]
    fault: str | None = None


class ReplyParser:
    """`template` is a response template of transformers, a JSON file of one, or a name in `RESPONSE_TEMPLATES`.

    None takes the tokenizer's own, or else the one that goes with its chat template, if there is one.
    """

    def __init__(self, tokenizer: Any, template: str | dict[str, Any] | None, stop_tokens: Collection[int]) -> None:
        self._tokenizer, self._stop_tokens = tokenizer, stop_tokens
        self._template = _default_template(tokenizer) if template is None else _read_template(template)
        if template is not None:
            try:
                tokenizer.get_response_parser(self._template, prefix="")
            except (ValueError, TypeError) as error:
                raise ReplayError(f"The response template is not one that transformers reads: {error}") from None

    def require_template(self, prompt: list[int]) -> None:
        """Refuse to go on without a template, or with one that cannot find where the reply to `prompt` begins."""
        cure = (
            f"Set rollout.response_template (for replay record, --response-template) to {', '.join(RESPONSE_TEMPLATES)}"
            " or a JSON file."
        )
        if self._template is None:
            raise ReplayError(f"The tokenizer has no response template, so tool calls cannot be read. {cure}")
        parser = self._tokenizer.get_response_parser(self._template, prefix=self._tokenizer.decode(prompt))
        if any(ASK["content"] in event.get("text", "") for event in parser.initial_events):
            raise ReplayError(
                f"The response template's start_anchor is not how the chat template opens a reply. {cure}"
            )

    def plain(self, turn: Experience) -> Reply:
        return Reply({"role": "assistant", "content": as_text(self._tokenizer, turn.tokens[turn.prompt_length :])})

    def parsed(self, turn: Experience, tools: Tools, seed: int) -> Reply:
        """Plain text if it cannot be parsed. `seed` decides the calls' ids, which some templates show."""
        if self._template is None:
            return self.plain(turn)
        prompt, reply = turn.tokens[: turn.prompt_length][-_PREFIX_TOKENS:], turn.tokens[turn.prompt_length :]
        try:
            fields = self._tokenizer.parse_response(reply.tolist(), self._template, prefix=prompt.tolist(), tools=tools)
            found = fields.pop("tool_calls", None) or []
            calls = [_call(each, derive_seed(seed, number)) for number, each in enumerate(found)]
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            is_a_call = tools and turn.finish_reason != "length"
            fault = str(error).rpartition("\n")[2][:200] or type(error).__name__
            return self.plain(turn)._replace(fault=fault if is_a_call else None)
        if calls and not tools:
            return self.plain(turn)
        content = str(fields.get("content") or "")
        if len(reply) and int(reply[-1]) in self._stop_tokens:  # The template may know only another of them.
            content = content.removesuffix(self._tokenizer.decode(reply[-1:].tolist()))
        message = {**fields, "role": "assistant", "content": content}
        return Reply({**message, "tool_calls": calls} if calls else message)


def _call(given: dict[str, Any], seed: int) -> dict[str, Any]:
    function = given.get("function", given)
    name, arguments = function.get("name"), function.get("arguments") or {}
    arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    if not (name and isinstance(name, str) and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and its arguments as an object")
    call_id = str(given.get("id") or f"{seed % 16**9:09x}")  # Mistral's template wants nine characters.
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _default_template(tokenizer: Any) -> dict[str, Any] | None:
    chat_template = str(tokenizer.chat_template)
    known = (template for signs, template in RESPONSE_TEMPLATES.values() if all(s in chat_template for s in signs))
    return getattr(tokenizer, "response_template", None) or next(known, None)


def _read_template(template: str | dict[str, Any]) -> dict[str, Any]:
    if isinstance(template, dict):
        return template
    if template in RESPONSE_TEMPLATES:
        return RESPONSE_TEMPLATES[template][1]
    try:
        return json.loads(Path(template).expanduser().read_bytes())
    except (OSError, ValueError) as error:
        raise ReplayError(
            f"The response template {template!r} is neither {' nor '.join(RESPONSE_TEMPLATES)} nor a JSON file: {error}"
        ) from None
