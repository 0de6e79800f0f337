"""The model sees what was written: nothing dropped, doubled or added."""

import string

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from replay import Experience, ReplayError
from replay.agents.chat import Renderer, tagged_reply
from tests.trainers.runs import write_lines
from tests.trainers.test_episodes import CHAT, Scripted, open_prompts, play

SPECIAL = ["<s>", "<end>", "<stop>", "<user>", "<think>", "</think>"]
BOS, END, STOP = range(3)
ASK = {"role": "user", "content": "ask"}


def tokenizer(turn="{{ m.role }}:{{ m.content }}<end>", around="$A"):
    """Like SentencePiece, it puts a space before the start of a text."""
    pieces = [*SPECIAL, "▁", *string.printable.replace(" ", "")]
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(prepend_scheme="first"), decoders.Fuse()
    core.add_special_tokens(SPECIAL)
    core.post_processor = processors.TemplateProcessing(single=around, special_tokens=[("<s>", BOS), ("<end>", END)])
    template = "{% for m in messages %}" + turn + "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=template, bos_token="<s>", eos_token="<end>")


def shown(words, content):
    return words.decode(Renderer(words, {}).prompt(content)).replace("▁", " ").strip()


def called(arguments):
    return {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}


@pytest.mark.parametrize("around", ["<s> $A", "<s> $A <end>"])
@pytest.mark.parametrize("text", ["hi", "<s>hi"])
def test_a_text_prompt_has_one_bos_and_no_eos(around, text):
    assert shown(tokenizer(around=around), text).replace(" ", "") == "<s>hi"


def test_a_rendered_prompt_is_not_rendered_again(tmp_path):
    with pytest.raises(ReplayError, match=r"row 1: It starts with the BOS"):
        open_prompts(write_lines(tmp_path / "p.jsonl", [{"prompt": "<s>user:hi"}]), tokenizer(), chat=True)
    with pytest.raises(ReplayError, match=r"row 1: It starts with <user>, so a chat template"):
        path = write_lines(tmp_path / "p.jsonl", [{"prompt": "<user>hi<end>"}])
        open_prompts(path, tokenizer("<user>{{ m.content }}<end>"), chat=True)


def test_an_object_as_content_is_shown_as_json():
    messages = [ASK, {"role": "tool", "content": {"ok": True}}]
    assert shown(tokenizer("{{ m.content }}<end>"), messages) == 'ask<end>{"ok": true}<end>assistant:'


KNOWS_TWO_ROLES = "{% if m.role in ['user', 'assistant'] %}{{ m.content }}<end>{% endif %}"
NAMES_CALLS = "{{ m.content }}{% for c in m.tool_calls or [] %}{{ c.function.name }}"


@pytest.mark.parametrize(
    ("turn", "message", "fault"),
    [
        (KNOWS_TWO_ROLES, {"role": "developer", "content": "ask"}, "content of message 2, whose role is 'developer'"),
        (KNOWS_TWO_ROLES, {"role": "tool", "content": "42"}, "role is 'tool'"),
        (KNOWS_TWO_ROLES, called({}), "the tool_calls of message 2"),
        (NAMES_CALLS + "{% endfor %}", called({"a": 1}), "the arguments"),
        (KNOWS_TWO_ROLES, {"role": "user", "content": [{"type": "image"}]}, "text alone"),
    ],
)
def test_a_part_that_the_template_drops_is_refused_before_the_first_step(tmp_path, turn, message, fault):
    path = write_lines(tmp_path / "p.jsonl", [{"prompt": [ASK]}, {"prompt": [ASK, message, ASK]}])
    with pytest.raises(ReplayError, match=f"row 2: .*{fault}"):
        open_prompts(path, tokenizer(turn))


@pytest.mark.parametrize("arguments", [{"a": 1}, '{"a": 1}'])
@pytest.mark.parametrize("written", ["c.function.arguments", "c.function.arguments | tojson"])
def test_arguments_are_written_as_json_whichever_form_the_template_takes(arguments, written):
    words = tokenizer(NAMES_CALLS + "{{ " + written + " }}{% endfor %}")
    assert shown(words, [ASK, called(arguments), ASK]) == 'askf{"a": 1}askassistant:'


@pytest.mark.parametrize("content", ["ask", [{"type": "text", "text": "ask"}]])
@pytest.mark.parametrize("turn", ["{{ m.content }}", "{% for part in m.content %}{{ part.text }}{% endfor %}"])
def test_content_is_shown_whichever_form_the_template_takes(content, turn):
    assert shown(tokenizer(turn), [{"role": "user", "content": content}]) == "askassistant:"


HOISTS_SYSTEM = "{% if loop.first %}{% for s in messages if s.role == 'system' %}{{ s.content }}{% endfor %}{% endif %}"


@pytest.mark.parametrize(("turn", "role"), [(KNOWS_TWO_ROLES, "tool"), (HOISTS_SYSTEM + KNOWS_TWO_ROLES, "system")])
def test_an_environments_message_must_show_after_the_reply(turn, role):
    with pytest.raises(ReplayError, match=f"leaves out .* role is '{role}'"):
        Renderer(tokenizer(turn), {}).after_reply([ASK], [{"role": role, "content": "42"}], END, [END])


@pytest.mark.parametrize(
    ("turn", "last", "expected"),
    [
        ("{{ m.content }}<end>", END, "ask<end>assistant:"),
        ("{{ m.content }}<end>", STOP, "ask<end>assistant:"),
        ("{{ m.content }}<end>", 20, "<end>ask<end>assistant:"),
        ("{{ m.content }}\n\n<end>", END, "ask\n\n<end>assistant:"),
        ("{{ m.content }}<stop><end>", END, "ask<stop><end>assistant:"),
        ("<user>{{ m.content }}", STOP, "<user>askassistant:"),
    ],
)
def test_a_turn_is_closed_once(turn, last, expected):
    words = tokenizer(turn)
    assert words.decode(Renderer(words, {}).after_reply([ASK], [ASK], last, [END, STOP])) == expected


@pytest.mark.parametrize("text", ["[42]", " [42]", "\n[42]"])
def test_an_environments_text_gains_no_space(text):
    words = tokenizer()
    assert words.decode(Renderer(words, {}).continuation(text)) == text.replace(" ", "▁")


def test_an_episode_that_fills_the_context_ends_by_length_with_what_the_model_saw():
    sampler = Scripted("<calc>2*3</calc>")
    sampler.context_length = 30
    [episode], metrics = play(sampler, CHAT)
    assert (episode.experience.finish_reason, len(episode.completion)) == ("length", 1)
    assert metrics["rollout/environment_failures"] == 0


@pytest.mark.parametrize(("prompt", "reply"), [("<s>q", "<think>a</think>b<end>"), ("q<think>", "a</think>b<end>")])
def test_a_tagged_reply_keeps_its_thinking_apart(prompt, reply):
    words = tokenizer()
    before, after = (Renderer(words, {}).continuation(text) for text in (prompt, reply))
    experience = Experience(tokens=before + after, prompt_length=len(before), logprobs=[-1.0] * len(after))
    assert tagged_reply(words, experience) == "<think>a</think>b"
