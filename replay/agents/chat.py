"""Turns text and conversations into tokens, and makes sure that the model is shown all that was written."""

import json
import re
import secrets
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product, takewhile
from os.path import commonprefix
from typing import Any

from torch import Tensor

from replay.errors import ReplayError
from replay.rollouts import Experience
from replay.values import located

Messages = list[dict[str, Any]]
Tools = list[dict[str, Any]] | None  # JSON schemas

_REPLY = f"reply{secrets.token_hex(8)}ends"  # No message can hold it.
ASK = {"role": "user", "content": "?"}
_ANY_TOOL: dict[str, Any] = {
    "type": "function",
    "function": {
        "name": "tool0shown",
        "description": "?",
        "parameters": {"type": "object", "properties": {"text": {"type": "string", "description": "?"}}},
    },
}
_ANY_CALL = {"id": "000000000", "type": "function", "function": {"name": "unknown", "arguments": {"text": "?"}}}
_ANY_RESULT = {"role": "tool", "name": "unknown", "tool_call_id": "000000000", "content": "?"}
_MARKS_REASONING = re.compile(r"think|thought|reason|channel|message", re.IGNORECASE)
_OPENS_REASONING = re.compile(r"[<\[◁]\|?(?!end_)[\w:]*(think|thought|reason)\w*\|?[>\]▷]\s*$", re.IGNORECASE)
# Text before a continuation. One of them will not merge with whatever it begins with.
_ANCHORS = ("\n", "0", "a", ".")


def as_text(tokenizer: Any, tokens: Tensor) -> str:
    """What the model wrote, with no spaces tidied away."""
    return tokenizer.decode(tokens.tolist(), skip_special_tokens=True, clean_up_tokenization_spaces=False)


def tagged_reply(tokenizer: Any, experience: Experience) -> str:
    """The last reply with the tags of its reasoning, even if they are special tokens or the template opened them."""
    is_reply = (experience.action_mask | experience.logprobs.isnan()).tolist()
    start = experience.prompt_length + max((n for n, own in enumerate(is_reply, 1) if not own), default=0)
    hidden = {n for n, t in tokenizer.added_tokens_decoder.items() if t.special and not _MARKS_REASONING.search(str(t))}

    def text(tokens: Tensor) -> str:
        return tokenizer.decode([n for n in tokens.tolist() if n not in hidden], clean_up_tokenization_spaces=False)

    opening = re.search(_OPENS_REASONING, text(experience.tokens[:start][-16:]))
    return (opening[0] if opening else "") + text(experience.tokens[start:])


class Renderer:
    """Encodes prompts and later turns. `template_options` are keywords for the tokenizer's chat template."""

    def __init__(self, tokenizer: Any, template_options: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._options = template_options
        self._forms: dict[int, tuple[bool, ...]] = {}

    def prompt(self, content: str | Messages, tools: Tools = None) -> list[int]:
        """Text gets the tokenizer's opening tokens unless it has them, and never its closing ones."""
        if not isinstance(content, str):
            return self._encode(self._render(self.checked(content, tools=tools), tools))
        tokens = self._encode(content)
        return tokens if tokens[: len(self._opening)] == self._opening else self._opening + tokens

    def continuation(self, text: str) -> list[int]:
        """The tokens of `text` inside a document. Many tokenizers put a space before the start of one."""
        for anchor in _ANCHORS:
            before, whole = self._encode(anchor), self._encode(anchor + text)
            if before and whole[: len(before)] == before:
                return whole[len(before) :]
        raise ReplayError(f"The tokenizer cannot append {text!r:.80} to earlier tokens. Start it with a line break.")

    def after_reply(
        self,
        history: Messages,
        added: Messages,
        last: int,
        stop_tokens: Collection[int],
        calls: Sequence[dict[str, Any]] = (),
        tools: Tools = None,
    ) -> list[int]:
        """The tokens between a reply to `history`, which made `calls` and ended on the token `last`, and the next."""
        # Templates rewrite earlier replies, dropping their reasoning, say. Only what follows the reply is taken.
        reply: dict[str, Any] = {"role": "assistant", "content": _REPLY}
        if tools and added and added[0]["role"] == "tool" and self.shows_calls:
            # A result's header may repeat the call's name, and some templates refuse a result without a call.
            calls = [_with_arguments(call, {"text": _REPLY}) for call in calls or [_ANY_CALL]]
            reply = {"role": "assistant", "content": "", "tool_calls": calls}
        marked = self.checked([*history, reply, *added], len(history), tools)
        text = self._render(marked, tools).rpartition(_REPLY)[2]
        if "tool_calls" in reply:  # The model wrote the rest of its call too, up to where the template closes a turn.
            rest = self._render(marked[: len(history) + 1], tools, add_generation_prompt=False).rpartition(_REPLY)[2]
            for closer in {*stop_tokens, *self._closers} & self._added.keys():
                rest = rest.partition(str(self._added[closer]))[0]
            text = text[len(commonprefix([rest, text])) :]  # noqa: RUF071  # texts, not paths
        tokens = self.continuation(text)
        if last not in stop_tokens:
            return tokens
        # The model has closed its turn, perhaps with another token than the template would.
        ends = {*stop_tokens, *self._closers}
        ending = list(takewhile(lambda token: token in ends or not self._tokenizer.decode([token]).strip(), tokens))
        closed = [last] if last in ending else self._closers
        return tokens[next((count for count, token in enumerate(ending, 1) if token in closed), 0) :]

    @cached_property
    def openers(self) -> tuple[str, ...]:
        """The special tokens with which a rendered chat begins."""
        tokens = [] if self._tokenizer.bos_token_id is None else [self._tokenizer.bos_token_id]
        with suppress(ReplayError):
            tokens += takewhile(self._added.__contains__, self._encode(self._render([ASK])))
        return tuple(text for text in self._tokenizer.convert_ids_to_tokens(tokens) if text.strip())

    def require_tools(self) -> None:
        """Refuse a template that does not show the tools, or what they return."""
        with located("The model cannot be given tools"):
            if _ANY_TOOL["function"]["name"] not in self._render(self.checked([ASK]), [_ANY_TOOL]):
                raise ReplayError("Its chat template leaves them out. Choose a model or a template that shows them.")
            self.after_reply([ASK], [_ANY_RESULT], -1, (), tools=[_ANY_TOOL])

    @cached_property
    def shows_calls(self) -> bool:
        """Whether the template writes a reply's `tool_calls`."""
        call = {"role": "assistant", "content": "", "tool_calls": [_ANY_CALL]}
        try:
            self.checked([ASK, call, _ANY_RESULT], tools=[_ANY_TOOL])
        except ReplayError:
            return False
        return True

    def checked(self, messages: Messages, reply: int | None = None, tools: Tools = None) -> Messages:
        """`messages` in a form of which the template shows every part, or after `reply` every later one.

        Templates differ in whether they take content as text or as parts, and arguments as JSON or as an object. Each
        shape of conversation is tried once, with markers in place of its texts.
        """
        marked, markers = _marked(messages, reply)
        shape = hash((repr(marked), bool(tools)))
        if shape not in self._forms:
            faults = {}
            for form in product((False, True), repeat=2):
                faults[form] = self._fault(_in_form(marked, *form), markers, reply is not None, tools)
                if faults[form] is None:
                    break
            else:
                raise ReplayError(faults[False, False])
            self._forms[shape] = form
        return _in_form(messages, *self._forms[shape])

    def _fault(self, marked: Messages, markers: dict[str, str], after_reply: bool, tools: Tools) -> str | None:
        try:
            text = self._render(marked, tools)
        except ReplayError as error:
            return str(error)
        if after_reply:
            _, found, text = text.partition(_REPLY)
            if not found:
                return "The model's chat template leaves earlier replies out, so turns cannot be joined."
        for marker, part in markers.items():
            is_garbled = f": '{marker}'" in text or f'\\"{marker}' in text  # Python's repr, or JSON inside JSON
            if marker not in text or is_garbled:
                return (
                    f"The model's chat template {'garbles' if is_garbled else 'leaves out'} {part}, so the model would "
                    "not see it. Put it in the text of a role that the template knows, or change the chat template."
                )
        return None

    def _render(self, messages: Messages, tools: Tools = None, add_generation_prompt: bool = True) -> str:
        options = {**self._options, "tools": tools} if tools else self._options
        try:
            return self._tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=add_generation_prompt, **options
            )
        except Exception as error:  # A template is code, and may raise anything.
            roles = ", ".join(str(message["role"]) for message in messages)
            raise ReplayError(f"The model's chat template refuses a conversation of {roles}: {error}") from None

    def _encode(self, text: str) -> list[int]:
        # JSON can hold half of a surrogate pair, which no tokenizer takes.
        return self._tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False)

    @cached_property
    def _added(self) -> dict[int, Any]:
        return self._tokenizer.added_tokens_decoder

    @cached_property
    def _opening(self) -> list[int]:
        whole = self._tokenizer.encode("a")
        return whole[: whole.index(self._encode("a")[0])]

    @cached_property
    def _closers(self) -> set[int]:
        """The special tokens with which the template ends a message, as opposed to beginning the next."""
        chats = [{**ASK, "content": _REPLY}], [ASK, {"role": "assistant", "content": _REPLY}]
        endings = (self._render(chat, add_generation_prompt=False).partition(_REPLY)[2].strip() for chat in chats)
        return {token for ending in endings for token in self.continuation(ending)[:1] if token in self._added}


def _with_arguments(call: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    return {**call, "function": {**call["function"], "arguments": arguments}}


def _marked(messages: Messages, reply: int | None) -> tuple[Messages, dict[str, str]]:
    """The conversation with a marker for each text, and what each of the markers that must show stands for."""
    markers: dict[str, str] = {}

    def mark(number: int, part: str) -> str:
        if reply is not None and number <= reply:
            return _REPLY if number == reply else "earlier"
        marker = f"part{len(markers)}shown"
        markers[marker] = f"{part} of message {number + 1}, whose role is {messages[number]['role']!r}"
        return marker

    def parts(number: int, content: list[Any]) -> Iterator[dict[str, Any]]:
        for part in content:
            if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
                raise ReplayError(f"Message {number + 1} holds {part!r:.60}. Prompts are text alone.")
            yield {**part, "text": mark(number, "the text")}

    def call(number: int, given: Any) -> dict[str, Any]:
        function = given.get("function", given) if isinstance(given, dict) else None
        if not isinstance(function, dict):
            raise ReplayError(f"Message {number + 1} has the tool call {given!r:.60}, which names no function.")
        arguments = {"argument": mark(number, "the arguments in the tool_calls")} if function.get("arguments") else {}
        as_given = json.dumps(arguments) if isinstance(function.get("arguments"), str) else arguments
        fields = {"name": mark(number, "the tool_calls"), "arguments": as_given}
        plain = {key: _stand_in(value) for key, value in given.items() if key != "type"}
        return {**given, **plain, **({"function": fields} if "function" in given else fields)}

    marked = []
    for number, message in enumerate(messages):
        own = {key: value if key == "role" else _stand_in(value) for key, value in message.items()}
        if isinstance(content := message.get("content"), dict):
            own["content"] = {"value": mark(number, "the content")}
        elif content:
            own["content"] = list(parts(number, content)) if isinstance(content, list) else mark(number, "the content")
        if message.get("tool_calls"):
            own["tool_calls"] = [call(number, each) for each in message["tool_calls"]]
        marked.append(own)
    return marked, markers


def _stand_in(value: Any) -> Any:
    """Ids and names differ in every row and change no shape. Mistral's template wants ids of nine characters."""
    return "123456789" if value and isinstance(value, str) else value


def _in_form(messages: Messages, other_content: bool, other_arguments: bool) -> Messages:
    """With text and lists of parts, or JSON arguments and objects, exchanged."""

    def call(given: dict[str, Any]) -> dict[str, Any]:
        if "function" in given:
            return {**given, "function": call(given["function"])}
        arguments = given.get("arguments") or {}
        try:
            other = json.loads(arguments) if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        except ValueError:
            raise ReplayError(f"A tool call's arguments are not JSON: {arguments!r:.80}") from None
        return {**given, "arguments": other}

    changed = [dict(message) for message in messages]
    has_parts = any(isinstance(message.get("content"), list | dict) for message in messages)
    for message in changed:
        content = message.get("content")
        if other_content and isinstance(content, list):
            message["content"] = "\n".join(part["text"] for part in content)  # as vLLM joins them
        elif other_content and isinstance(content, dict):
            message["content"] = json.dumps(content, ensure_ascii=False)
        elif other_content and not has_parts and content is not None:
            message["content"] = [{"type": "text", "text": content}]
        if other_arguments and message.get("tool_calls"):
            message["tool_calls"] = list(map(call, message["tool_calls"]))
    return changed
