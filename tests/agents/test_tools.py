import asyncio
import json
import sys
import threading

import pytest

from replay import ReplayError, ReplayWarning
from tests.agents.scripts import ASK, TEMPLATE, WORDS, Script, call, play, tokenizer, trained_text
from tests.trainers.runs import write_lines
from trainers import load_config
from trainers.data.episodes import build_player
from trainers.data.prompts import Prompts

RELEASED = threading.Event()


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: One.
        b: The other.
    """
    return a + b


async def describe(size: int) -> dict:
    """Describe a thing.

    Args:
        size: How long the answer is.
    """
    await asyncio.sleep(0)
    return {"text": "x" * size}


def misbehave(how: str) -> str:
    """Fail.

    Args:
        how: In which way.
    """
    return {"raise": lambda: 1 / 0, "exit": sys.exit, "hang": lambda: RELEASED.wait(60)}[how]()


def undocumented(a):
    return a


TOOLS = f"rollout.tools=[{__name__}:add, {__name__}:describe, {__name__}:misbehave]"


def results(played):
    return [message["content"] for message in played.completion if message["role"] == "tool"]


def test_calls_are_answered_in_order_and_only_replies_carry_loss():
    first = "<think>hm</think>" + call("add", a=2, b="3") + call("describe", size=1)
    [played], metrics = play(Script(first, "5"), TOOLS)
    assert results(played) == ["5", '{"text": "x"}'], "the schema casts an argument"
    assert played.completion[0]["reasoning_content"] == "hm" and played.completion[-1]["content"] == "5"
    assert WORDS.decode(played.experience.tokens) == (
        "<|im_start|>system\n<tool_call><args-json-object> add describe misbehave<|im_end|>\n"
        f"<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n{first}<|im_end|>\n"
        '<|im_start|>tool\n5<|im_end|>\n<|im_start|>tool\n{"text": "x"}<|im_end|>\n<|im_start|>assistant\n5<|im_end|>'
    )
    assert trained_text(played.episode) == f"{first}<|im_end|>5<|im_end|>"
    assert [metrics[f"rollout/{key}"] for key in ("turns", "tool_calls", "tool_errors")] == [2, 2, 0]


@pytest.mark.parametrize("lockstep", [False, True])
@pytest.mark.parametrize(
    ("reply", "counted", "told"),
    [
        (call("misbehave", how="raise"), "tool_errors", "ZeroDivisionError"),
        (call("misbehave", how="exit"), "tool_errors", "SystemExit"),
        (call("add", a=1), "tool_errors", "missing 1 required"),
        (call("misbehave", how="hang"), "tool_timeouts", "did not answer in time"),
        (call("subtract"), "unknown_tools", "no tool 'subtract'. The tools are: add, describe, misbehave"),
        ("<tool_call>{oops</tool_call>", "malformed_calls", "could not be read"),
        ('<tool_call>{"name": "add", "arguments": [1]}</tool_call>', "malformed_calls", "could not be read"),
        ("<tool_call>7</tool_call>", "malformed_calls", "could not be read"),
        (call("describe", size=500), "cut_results", "[412 more characters were cut]"),
    ],
)
def test_a_call_that_goes_wrong_becomes_a_message_and_is_counted(reply, counted, told, lockstep):
    timeout = 0.2 if counted == "tool_timeouts" else 60
    limits = f"rollout={{environment_timeout: {timeout}, max_result_characters: 100, lockstep: {lockstep}}}"
    [played], metrics = play(Script(reply, "done"), TOOLS, limits)
    assert told in results(played)[0] and told in WORDS.decode(played.experience.tokens)
    assert trained_text(played.episode) == f"{reply}<|im_end|>done<|im_end|>"
    assert {key.removeprefix("rollout/") for key in metrics if metrics[key]} == {"turns", "tool_calls", counted}


def test_a_call_that_was_cut_off_is_neither_run_nor_malformed():
    [played], metrics = play(Script('<tool_call>{"name": "ad...'), TOOLS)
    assert played.episode.truncated and metrics["rollout/tool_calls"] == 0


WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object", "properties": {}}}}


def weather_station(messages):
    return {"role": "tool", "content": "rain"} if messages[-1].get("tool_calls") else None


@pytest.mark.parametrize("tools", [["add", WEATHER], json.dumps([f"{__name__}:add", WEATHER["function"]])])
def test_a_row_chooses_functions_and_brings_schemas_for_the_environment_to_answer(tools):
    sampler = Script(call("describe", size=1), call("add", a=1, b=1), call("weather"), "done")
    [played], _ = play(sampler, TOOLS, f"rollout.environment={__name__}:weather_station", rows=[{"tools": tools}])
    assert "<args-json-object> add weather<|im_end|>" in WORDS.decode(played.experience.tokens)
    assert results(played) == ["Error: there is no tool 'describe'. The tools are: add, weather.", "2", "rain"]


def test_the_tools_of_every_row_are_checked_at_the_start_and_never_imported(tmp_path):
    path = write_lines(tmp_path / "p.jsonl", [{"prompt": ASK, "tools": tools} for tools in (["add"], ["os:getcwd"])])

    def build(*settings):
        config = load_config(None, settings)
        build_player(config, Script(), WORDS, [0], ["tools"], [Prompts(str(path), "train", config.data, WORDS)])

    with pytest.raises(ReplayError, match=r"row 2: It has the tool 'os:getcwd'.*never imported"):
        build(TOOLS)
    with pytest.warns(ReplayWarning, match=r"rollout.tools=\[\]"):
        build()


UNKNOWN_FORMAT = TEMPLATE.replace("<args-json-object>", "")


@pytest.mark.parametrize(
    ("template", "setting", "message"),
    [
        (TEMPLATE, f"rollout.tools=[{__name__}:undocumented]", "undocumented cannot be shown.*\n.*docstring"),
        (TEMPLATE, f"rollout.tools=[{__name__}:add, {__name__}:add]", "Two tools are called 'add'"),
        (TEMPLATE, "rollout.stop=[<note>]", "special token <note>"),
        (TEMPLATE, "rollout.response_template=absent.json", "nor a JSON file"),
        (TEMPLATE, "rollout.response_template={fields: 3}", "not one that transformers reads"),
        (TEMPLATE, "rollout.response_template=granite", "start_anchor"),
        (UNKNOWN_FORMAT, TOOLS, "no response template.*rollout.response_template"),
        (TEMPLATE.replace("{{ t.function.name }}", ""), TOOLS, "leaves them out"),
        (TEMPLATE.replace("m.content }}", "m.content if m.role != 'tool' }}"), TOOLS, "role is 'tool'"),
    ],
    ids=range(9),
)
def test_what_would_make_tools_useless_is_refused_before_sampling(template, setting, message):
    with pytest.raises(ReplayError, match=message):
        play(Script(words=tokenizer(template)), TOOLS, setting)


def test_a_response_template_comes_from_the_setting_or_the_tokenizer(tmp_path):
    transform = {"function": {"name": "add", "arguments": "{content}"}}
    calls = {"open": "[[", "close": "]]", "content": "json", "repeats": True, "transform": transform}
    own = {"start_anchor": "assistant\n", "fields": {"content": {}, "tool_calls": calls}}
    (tmp_path / "own.json").write_text(json.dumps(own))
    words = tokenizer(UNKNOWN_FORMAT)
    for setting, words.response_template in ((tmp_path / "own.json", None), ("null", own)):
        sampler = Script('[[{"a": 1, "b": 2}]]', "3", words=words)
        [played], _ = play(sampler, TOOLS, f"rollout.response_template={setting}")
        assert [message["content"] for message in played.completion] == ["", "3", "3"]
