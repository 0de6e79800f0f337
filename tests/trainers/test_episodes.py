import sys
import time

import datasets
import pytest
import torch

from replay import Experience, ReplayError, ReplayWarning, Sampling
from tests.trainers.runs import END, ascii_tokenizer, write_lines
from trainers import load_config
from trainers.config.schema import DataConfig
from trainers.data.episodes import build_player
from trainers.data.prompts import Prompt, Prompts
from trainers.data.sources import DataOrder

TOKENIZER = ascii_tokenizer()
ROWS = [{"prompt": "one", "answer": "a"}, {"prompt": "two", "answer": "b"}]


def open_prompts(name, tokenizer=TOKENIZER, **settings):
    return Prompts(str(name), "train", DataConfig(**settings), tokenizer)


@pytest.mark.parametrize("form", ["jsonl", "csv", "parquet", "saved", "splits"])
def test_prompts_come_from_files_and_saved_folders(tmp_path, form):
    rows, path = datasets.Dataset.from_list(ROWS), tmp_path / f"prompts.{form}"
    splits = datasets.DatasetDict(train=rows)
    writers = {"jsonl": rows.to_json, "csv": rows.to_csv, "parquet": rows.to_parquet, "saved": rows.save_to_disk}
    writers.get(form, splits.save_to_disk)(str(path))
    assert open_prompts(path)[1] == Prompt("two", list(b"two"), {"answer": "b"}, f"{path} row 2")


def test_a_hub_name_goes_to_load_dataset(monkeypatch):
    calls = []
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *a, **k: calls.append((a, k)) or datasets.Dataset.from_list(ROWS)
    )
    assert len(open_prompts("some/name", subset="main")) == 2
    assert calls == [(("some/name", "main"), {"split": "train"})]


def test_chats_go_through_the_template(tmp_path):
    text = write_lines(tmp_path / "text.jsonl", ROWS)
    chat = write_lines(tmp_path / "chat.jsonl", [{"prompt": [{"role": "user", "content": "one"}]}])
    for prompts in (open_prompts(text, chat=True, system_prompt="hi"), open_prompts(chat, system_prompt="hi")):
        assert TOKENIZER.decode(prompts[0].tokens) == "[s]hi<end>\n[u]one<end>\n[a]"


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (None, {}, "There is no file"),
        ('{"prompt": "a"}\n{"prompt": ', {}, "Cannot open the prompts"),
        ('{"question": "a"}', {}, "data.prompt_column to one of: question"),
        ('{"prompt": "a"}\n{"prompt": ""}', {}, "row 2: a prompt is text"),
        ('{"prompt": "a"}', {"system_prompt": "s"}, "needs data.chat=true"),
        ("", {}, "has no rows"),
        ('{"prompt": [{"role": "user", "text": "a"}]}', {}, "row 1: a prompt is text or a list of messages"),
        ('{"prompt": [{"role": "assistant", "content": "a"}]}', {}, "row 1 ends with an assistant message"),
    ],
)
def test_bad_prompts_are_named(tmp_path, content, settings, message):
    if content is not None:
        (tmp_path / "p.jsonl").write_text(content)
    with pytest.raises(ReplayError, match=message):
        open_prompts(tmp_path / "p.jsonl", **settings)


def test_each_pass_takes_every_item_once_in_a_new_order():
    order = DataOrder(10, load_config(None, ["rollout.groups=4"]), 0, 0)
    taken = [order.item(step, group) for step in range(5) for group in range(4)]
    assert sorted(taken[:10]) == sorted(taken[10:]) == list(range(10)) and taken[:10] != taken[10:]
    smaller_steps = DataOrder(10, load_config(None, ["rollout.groups=2"]), first_step=2, first_position=8)
    assert [smaller_steps.item(step, group) for step in (2, 3) for group in range(2)] == taken[8:12]


class Scripted:
    """Says each reply in turn. Padding leads every reply: it decodes to nothing, so re-encoding would lose it."""

    context_length = None

    def __init__(self, *replies):
        self.replies, self.requests = list(replies), []

    def generate(self, requests):
        self.requests += requests
        return [self._say(request, self.replies.pop(0)) for request in requests]

    def _say(self, request, text):
        if text is None:
            return None
        reply = [0, *text.encode()] + ([] if text.endswith("...") else [END])
        return Experience(
            tokens=[*request.prompt, *reply],
            prompt_length=len(request.prompt),
            logprobs=[-1.0] * len(reply),
            sampling=request.sampling,
            finish_reason="stop" if reply[-1] == END else "length",
        )


def play(sampler, content, environment="trainers.calculator:environment", count=1, lockstep=False):
    limits = f"rollout={{environment_timeout: 1, max_turns: 3, lockstep: {lockstep}}}"
    config = load_config(None, [f"rollout.environment={environment}", limits])
    prompt = Prompt(content, list(b"Q:"), {"answer": "6"}, "row 1")
    return build_player(config, sampler, TOKENIZER, [END], ["answer"]).play(
        [(prompt, n) for n in range(count)], Sampling()
    )


CHAT = [{"role": "user", "content": "Q"}]


def test_turns_are_joined_by_token_ids_and_only_replies_carry_loss():
    sampler = Scripted("<calc>2*3</calc>", "6")
    [episode], metrics = play(sampler, CHAT)
    experience = episode.experience
    first, bridge, second = "<pad><calc>2*3</calc><end>", "\n[u]<result>6</result><end>\n[a]", "<pad>6<end>"
    assert TOKENIZER.decode(experience.tokens) == "Q:" + first + bridge + second
    assert TOKENIZER.decode(experience.tokens[2:][experience.action_mask]) == first + second
    assert [message["content"] for message in episode.completion] == ["<calc>2*3</calc>", "<result>6</result>", "6"]
    assert metrics["rollout/turns"] == 2
    assert sampler.requests[1].routes_from == 2 + len(TOKENIZER.encode(first)) - 1
    assert sampler.requests[0].seed != sampler.requests[1].seed


def test_a_plain_prompt_is_continued_with_plain_text():
    [episode], _ = play(Scripted("<calc>2*3</calc>", "6"), "Q:")
    assert episode.completion == "<calc>2*3</calc><result>6</result>6"
    assert torch.equal(episode.experience.action_mask.logical_not().sum(), torch.tensor(len("<result>6</result>")))


@pytest.mark.parametrize(("replies", "turns"), [(["<calc>1</calc>"] * 9, 3), (["<calc>1</calc>..."], 1)])
def test_an_episode_ends_at_the_turn_limit_or_when_a_reply_is_cut_off(replies, turns):
    assert play(Scripted(*replies), CHAT)[1]["rollout/turns"] == turns


async def picky(reply, messages, answer):
    assert messages == [*CHAT, {"role": "assistant", "content": reply}] or len(messages) > 2
    return {"go": {"role": "tool", "content": answer}, "done": None}[reply]


def confused(reply):
    return 7


def test_a_failing_environment_or_sampler_loses_that_episode_alone():
    with pytest.warns(ReplayWarning, match="KeyError"):
        sampler = Scripted("go", "what", "go", "done", None)  # Lockstep says who gets which reply.
        episodes, metrics = play(sampler, CHAT, f"{__name__}:picky", count=3, lockstep=True)
    assert episodes[1:] == [None, None] and episodes[0].completion[1] == {"role": "tool", "content": "6"}
    assert metrics["rollout/environment_failures"] == 1


def unruly(reply):
    return {"hang": lambda: time.sleep(60), "exit": sys.exit, "done": lambda: None}[reply]()


@pytest.mark.parametrize("lockstep", [False, True])
def test_an_environment_that_hangs_or_exits_loses_that_episode_alone(lockstep):
    with pytest.warns(ReplayWarning, match="environment_timeout"):
        episodes, metrics = play(Scripted("hang", "exit", "done"), CHAT, f"{__name__}:unruly", 3, lockstep)
    assert [each is None for each in episodes] == [True, True, False] and metrics["rollout/environment_failures"] == 2


def test_an_environment_that_returns_something_else_is_named():
    with pytest.raises(ReplayError, match="confused returned 7"):
        play(Scripted("a"), CHAT, f"{__name__}:confused")
