"""Real chat templates, from the collection that TRL ships: appending gives the tokens that rendering would."""

import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from transformers.utils import get_json_schema

from replay import Experience
from replay.agents.chat import Renderer
from replay.agents.replies import ReplyParser
from tests.agents.scripts import ASK, tokenizer
from tests.agents.test_tools import add

TOOLS = [get_json_schema(add)]
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": "add", "arguments": {"a": 2, "b": 3}}}
CALLED = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "name": "add", "tool_call_id": CALL["id"], "content": "five"}
# The token on which each model ends a call.
CLOSERS = {
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_coder": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "llama3_1": "<|eot_id|>",
    "gptoss": "<|call|>",
    "glm4moe": "<|observation|>",
    "mistral_medium_3_5": "</s>",
}


def words_of(family):
    if (trl := find_spec("trl")) is None:
        pytest.skip("needs trl")
    template = (Path(trl.origin).parent / "chat_templates" / f"{family}.jinja").read_text()
    return tokenizer(template, list(dict.fromkeys([CLOSERS[family], *re.findall(r"<\|\w+\|>", template)])))


@pytest.mark.parametrize("family", CLOSERS)
def test_what_follows_a_call_is_what_the_template_writes(family):
    words = words_of(family)
    renderer = Renderer(words, {})
    renderer.require_tools()
    whole = words.decode(renderer.prompt([*ASK, CALLED, RESULT], TOOLS))
    expected = whole[whole.index(CLOSERS[family], whole.rindex("3", 0, whole.index("five"))) + len(CLOSERS[family]) :]
    assert words.decode(renderer.after_reply(ASK, [RESULT], 0, [0], [CALL], TOOLS)) == expected


XML = "<tool_call>\n<function=add>\n<parameter=a>\n2\n</parameter>\n<parameter=b>\n{}\n</parameter>\n</function>\n"


@pytest.mark.parametrize(
    ("family", "reply", "b"),
    [
        ("qwen2_5", 'So.\n<tool_call>\n{"name": "add", "arguments": {"a": 2, "b": 3}}\n</tool_call>', 3),
        (
            "qwen3",
            '<think>\nhm\n</think>\n\nSo.<tool_call>{"name": "add", "arguments": {"a": 2, "b": 3}}</tool_call>',
            3,
        ),
        ("qwen3_coder", f"So.\n\n{XML.format('  x = 1')}</tool_call>\n", "  x = 1"),
        ("qwen3_5_think", f"hm\n</think>\n\nSo.\n\n{XML.format(3)}</tool_call>", 3),
        ("qwen3_coder", '<tool_call>{"name": "add"}</tool_call>', None),
    ],
)
def test_the_shipped_response_templates_are_found_and_read_calls(family, reply, b):
    words = words_of(family)
    prompt, sampled = Renderer(words, {}).prompt(ASK, TOOLS), [*words.encode(reply), 0]
    turn = Experience(tokens=prompt + sampled, prompt_length=len(prompt), logprobs=[-1.0] * len(sampled))
    message, fault = ReplyParser(words, None, [0]).parsed(turn, TOOLS, 0)
    if b is None:
        assert fault and "tool_calls" not in message
    else:
        assert [each["function"] for each in message["tool_calls"]] == [{"name": "add", "arguments": {"a": 2, "b": b}}]
        assert (message["content"], message.get("reasoning_content")) == ("So.", "hm" if "hm" in reply else None)
