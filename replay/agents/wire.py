"""OpenAI's chat completions as they are sent: what a request may ask for, and the forms of a reply."""

import json
import time
import uuid
from typing import Annotated, Any, Literal, TypeVar

import orjson
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from replay.agents.chat import Messages

Model = TypeVar("Model", bound=BaseModel)
Text = Annotated[str, Field(min_length=1, max_length=1024)]
Penalty = Annotated[float, Field(ge=-2, le=2)]

# They change nothing that is sampled.
_LABELS = (
    *("model", "user", "metadata", "store", "service_tier", "safety_identifier"),
    *("prompt_cache_key", "prompt_cache_retention"),
)
_CONSTRAINS = "constrains the tokens in a way that the trainer cannot replay"
# The values with which each does nothing, and why no other is taken.
_NEUTRAL_ONLY: dict[str, tuple[tuple[Any, ...], str]] = {
    "n": ((1,), "asks for several replies, and an episode has one reward. Open an episode for each, in one group"),
    "response_format": (({"type": "text"},), f"{_CONSTRAINS}. Describe the format in the prompt"),
    "top_logprobs": ((0,), "is not served"),
    "modalities": ((["text"],), "asks for more than text"),
}


class Refusal(Exception):
    """An HTTP error. `param` names the field at fault."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        self.status = status
        kind = "invalid_request_error" if status < 500 else "server_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(BaseModel):
    id: str | None = None
    function: _Function


class _Message(BaseModel):
    """Clients send a reply back with fields of their own, which no chat template reads."""

    role: str
    content: str | list[dict[str, Any]] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None


class ChatRequest(Body):
    messages: list[_Message] = Field(min_length=1, max_length=4096)
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"
    parallel_tool_calls: bool = True
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: Text | Annotated[list[Text], Field(max_length=16)] = []
    seed: int | None = None
    logprobs: bool = False
    stream: bool = False
    stream_options: dict[str, Any] = {}
    chat_template_kwargs: dict[str, Any] = {}
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, ge=-1, lt=2**31)
    top_p: float | None = Field(default=None, gt=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: Penalty | None = None
    frequency_penalty: Penalty | None = None
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], Annotated[float, Field(ge=-100, le=100)]] = {}

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    def conversation(self) -> Messages:
        """The messages as chat templates take them: content as text, arguments as objects, results with a name."""
        names: dict[str | None, str] = {}
        messages = []
        for given in self.messages:
            message = given.model_dump(exclude_none=True, exclude={"tool_calls"}) | {"content": _text(given.content)}
            if given.tool_calls:
                names |= {call.id: call.function.name for call in given.tool_calls}
                message["tool_calls"] = list(map(_call, given.tool_calls))
            if given.role == "tool" and given.tool_call_id in names:
                message.setdefault("name", names[given.tool_call_id])
            messages.append(message)
        if messages[-1]["role"] == "assistant":
            raise Refusal(
                400, "The last of the messages is the assistant's, and a reply cannot be prefilled.", "messages"
            )
        return messages


def read_json(body: bytes) -> dict[str, Any]:
    """The fields that are not null."""
    try:
        fields = orjson.loads(body or b"{}")
    except orjson.JSONDecodeError as error:
        raise Refusal(400, f"The body is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise Refusal(400, "The body must be a JSON object.")
    return {name: value for name, value in fields.items() if value is not None}


def validated(model: type[Model], fields: dict[str, Any]) -> Model:
    try:
        return model.model_validate(fields)
    except ValidationError as error:
        fault = error.errors()[0]
        name, path = str(fault["loc"][0])[:80], ".".join(map(str, fault["loc"]))[:200]
        if fault["type"] == "extra_forbidden":
            known = ", ".join(model.model_fields)
            raise Refusal(400, f"{name} is not supported, and would be ignored. There are: {known}.", name) from None
        raise Refusal(400, f"{path}: {fault['msg']}.", name) from None


def read_request(body: bytes) -> ChatRequest:
    fields = {name: value for name, value in read_json(body).items() if name not in _LABELS}
    for name, (neutral, reason) in _NEUTRAL_ONLY.items():
        if fields.pop(name, neutral[0]) not in neutral:
            raise Refusal(400, f"{name} {reason}.", name)
    if fields.get("tool_choice", "auto") not in ("auto", "none"):
        raise Refusal(400, f'tool_choice {_CONSTRAINS}. Use "auto", and ask for the call in the prompt.', "tool_choice")
    request = validated(ChatRequest, fields)
    for tool in request.tools:
        if not (isinstance(function := tool.get("function"), dict) and isinstance(function.get("name"), str)):
            raise Refusal(400, 'Each of tools must be {"type": "function", "function": {"name": ...}}.', "tools")
    return request


def _text(content: str | list[dict[str, Any]] | None) -> str:
    if not isinstance(content, list):
        return content or ""
    if not all(isinstance(part.get("text"), str) for part in content):
        raise Refusal(400, "A part of the messages is not text. Images, audio and files are not recorded.", "messages")
    return "\n".join(part["text"] for part in content)


def _call(given: _Call) -> dict[str, Any]:
    arguments: Any = given.function.arguments or {}
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        raise Refusal(400, f"In messages, the arguments of {given.function.name!r:.80} are no JSON object.", "messages")
    function = {"name": given.function.name, "arguments": arguments}
    return {"id": given.id or "000000000", "type": "function", "function": function}


def completion(
    model: str, reply: dict[str, Any], is_cut: bool, counts: tuple[int, int], logprobs: list[tuple[str, float]] | None
) -> dict[str, Any]:
    """The body of a whole reply. `counts` are the tokens of the prompt and of the reply."""
    message = {"role": "assistant", "content": reply["content"]}
    if reasoning := reply.get("reasoning_content") or reply.get("thinking"):
        message["reasoning_content"] = reasoning
    if calls := reply.get("tool_calls"):
        message["content"] = reply["content"] or None
        message["tool_calls"] = [
            {**call, "function": {**call["function"], "arguments": json.dumps(call["function"]["arguments"])}}
            for call in calls
        ]
    tokens = [{"token": t, "logprob": p, "bytes": list(t.encode()), "top_logprobs": []} for t, p in logprobs or ()]
    choice = {
        "index": 0,
        "message": message,
        "logprobs": None if logprobs is None else {"content": tokens},
        "finish_reason": "length" if is_cut else "tool_calls" if calls else "stop",
    }
    return {
        "id": f"chatcmpl-{uuid.uuid4().hex}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": model,
        "choices": [choice],
        "usage": {"prompt_tokens": counts[0], "completion_tokens": counts[1], "total_tokens": sum(counts)},
    }


def as_events(whole: dict[str, Any], with_usage: bool) -> str:
    """A whole reply as server-sent events."""
    [choice] = whole["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [{"index": index, **call} for index, call in enumerate(delta["tool_calls"])]
    steps = [
        {"delta": {"role": delta.pop("role")}, "finish_reason": None},
        {"delta": delta, "logprobs": choice["logprobs"], "finish_reason": None},
        {"delta": {}, "finish_reason": choice["finish_reason"]},
    ]
    parts: list[dict[str, Any]] = [{"choices": [{"index": 0, **step}]} for step in steps]
    parts += [{"choices": [], "usage": whole["usage"]}] * with_usage
    head = {name: whole[name] for name in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    return "".join(f"data: {json.dumps(head | part)}\n\n" for part in parts) + "data: [DONE]\n\n"
