"""The endpoint, through the real `openai` client."""

import asyncio
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import openai
import pytest

import replay
from replay import Episode, ReplayError, ReplayWarning, Sampling
from replay.agents.conversation import Chat
from replay.agents.driver import Driver
from replay.agents.endpoint import MAX_BODY_BYTES
from replay.agents.recording import Recording, check_place
from replay.agents.sessions import Terms
from tests.agents.scripts import ASK, WORDS, Script, call, play, trained_text

ADD = {"type": "function", "function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}
CLIENT = openai.OpenAI(base_url="http://127.0.0.1", api_key="none", max_retries=0)
HTTP = httpx.Client(timeout=60)


class Served:
    def __init__(self, held, sampler, folder, *, imposed=(), history="append", pace="alone", **options):
        self.folder, driver = folder, Driver(sampler, pace)
        chat, terms = Chat(sampler.words, [0], history=history), Terms("tiny", Sampling(top_k=50), imposed, 64)
        self.recording = Recording(driver, chat, terms, folder, **options)
        self.url = self.recording.url
        (thread := threading.Thread(target=self._serve)).start()
        held.callback(thread.join)
        held.callback(driver.close)

    def _serve(self):
        with suppress(ReplayError):
            self.recording.serve()

    def post(self, path, key=None, **options):
        headers = ({"Authorization": f"Bearer {key}"} if key else {}) | options.pop("headers", {})
        return HTTP.post(self.url + path, headers=headers, **options)

    def open(self, **body):
        return CLIENT.with_options(base_url=f"{self.url}/v1", api_key=self.post("/episodes", json=body).json()["key"])

    def end(self, client, reward=1.0):
        name = self.post("/episodes/end", client.api_key, json={"reward": reward}).raise_for_status().json()["id"]
        [episode] = Episode.from_experiences(replay.load(self.folder / f"{name}.arrow"))
        return episode


@pytest.fixture
def serve(tmp_path):
    with ExitStack() as held:
        yield lambda sampler, **options: Served(held, sampler, tmp_path / "episodes", **options)


def ask(client, messages=ASK, **options):
    return client.chat.completions.create(model="any", messages=messages, **options)


def streamed(client, messages, **options):
    usage = {"include_usage": True}
    with client.chat.completions.stream(model="any", messages=messages, stream_options=usage, **options) as stream:
        return stream.get_final_completion()


@pytest.mark.parametrize("send", [ask, streamed])
def test_a_tool_loop_is_one_sequence_of_the_tokens_that_were_sampled(serve, send):
    # A template would write neither these spaces nor "2" back.
    first = '<think>hm</think> <tool_call>{"arguments":{"a":"2"},  "name":"add"}</tool_call>' + call("add", a=3)
    served = serve(Script(first, "5"))
    client, messages = served.open(group="g", info={"answer": "5"}), list(ASK)
    assert [model.id for model in client.models.list()] == ["tiny"]
    [choice] = send(client, messages, tools=[ADD]).choices
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, choice.message.reasoning_content) == (
        "tool_calls",
        None,
        "hm",
    )
    assert [json.loads(each.function.arguments) for each in calls] == [{"a": 2}, {"a": 3}] and calls[0].id != calls[
        1
    ].id
    messages += [choice.message, *({"role": "tool", "tool_call_id": each.id, "content": "ok"} for each in calls)]
    last = send(client, messages, tools=[ADD])
    episode = served.end(client, 0.5)
    [sequence] = episode.experiences
    assert (last.choices[0].message.content, last.usage.total_tokens) == ("5", len(sequence.tokens))
    assert (episode.group, episode.reward, sequence.info["answer"], sequence.info["messages"]) == ("g", 0.5, "5", ASK)
    assert trained_text(episode) == f"{first}<|im_end|>5<|im_end|>" and len(sequence.info["completion"]) == 4


def said(text, role="assistant"):
    return {"role": role, "content": text}


@pytest.mark.parametrize(("history", "sequences"), [("append", 3), ("render", 4)])
def test_branches_and_sub_agents_are_new_sequences_and_each_token_is_trained_once(serve, history, sequences):
    served = serve(Script("<think>t</think>a", "b", "c", "d", "e"), history=history)
    client = served.open()
    ask(client)
    ask(client, [*ASK, said("a"), said("go on", "user")])
    ask(client, [*ASK, said("a"), said("or else", "user")])
    ask(client, [said("a sub-agent", "developer"), *ASK])
    ask(client, [*ASK, said("a"), said("go on", "user"), said("b"), said("end", "user")])
    episode = served.end(client)
    assert len(episode.experiences) == sequences and len(set(replay.collate([episode]).groups.tolist())) == 1
    assert sorted(trained_text(episode).split("<|im_end|>")) == ["", "<think>t</think>a", "b", "c", "d", "e"]


def test_turns_that_continue_one_reply_at_once_train_it_once(serve):
    together = threading.Barrier(2, timeout=60)

    class Overlapping(Script):
        async def sample(self, request):
            if self.requests:
                await asyncio.to_thread(together.wait)
            return await super().sample(request)

    served = serve(Overlapping("a", "b", "c"))
    ask(client := served.open())
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda text: ask(client, [*ASK, said("a"), said(text, "user")]), "xy"))
    assert sorted(trained_text(served.end(client)).split("<|im_end|>")) == ["", "a", "b", "c"]


class Held(Script):
    """Its replies wait for `go`."""

    def __init__(self, *replies):
        super().__init__(*replies)
        self.go, self.asked = threading.Event(), threading.Event()

    def generate(self, requests):
        self.asked.set()
        assert self.go.wait(60)
        return super().generate(requests)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_the_clients_retry_after_a_time_out_gets_the_same_sample(serve):
    served = serve(sampler := Held("a", "b"))
    client = served.open()
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(ask, client.with_options(timeout=0.3, max_retries=8))
        wait_until(lambda: served.recording.counts["repeated_requests"])
        sampler.go.set()
        assert reply.result().choices[0].message.content == "a"
    assert trained_text(served.end(client)) == "a<|im_end|>" and len(sampler.requests) == 1


@pytest.mark.parametrize(("again", "trained"), [(ASK, "a"), ([said("other", "user")], "b")])
def test_a_reply_that_nobody_waited_for_is_trained_only_if_it_is_asked_for_again(serve, again, trained):
    served = serve(sampler := Held("a", "b"))
    with pytest.raises(openai.APITimeoutError):
        ask((client := served.open()).with_options(timeout=0.3))
    wait_until(lambda: sampler.asked.is_set() and not served.recording._open[client.api_key].session.is_waiting)
    sampler.go.set()
    ask(client, again)
    assert trained_text(served.end(client)) == f"{trained}<|im_end|>"


def test_only_a_marked_repeat_of_a_delivered_request_is_a_retry(serve):
    served = serve(Script(None, "a", "b", "c"))
    client, marks = served.open(), [{}, {"x-stainless-retry-count": "1"}, *[{"Idempotency-Key": "k"}] * 2]
    with pytest.raises(openai.InternalServerError, match="lost"):
        ask(client)
    replies = [ask(client, extra_headers=mark).choices[0].message.content for mark in (marks[1], *marks)]
    assert replies == ["a", "b", "b", "c", "c"] and len(served.end(client).experiences) == 3


def test_ending_an_episode_gives_up_the_reply_under_way(serve):
    served = serve(sampler := Held("a"))
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(ask, client := served.open())
        assert sampler.asked.wait(60)
        assert served.post("/episodes/end", client.api_key, json={"reward": 1}).json()["id"] is None
        with pytest.raises(openai.BadRequestError, match="episode ended"):
            reply.result()
    sampler.go.set()
    assert list(served.folder.iterdir()) == []


def test_many_episodes_at_once_stay_apart(serve):
    served = serve(Script(lambda text: text.split("\n")[1].removesuffix("<|im_end|>")), pace="gathered")

    def episode(number):
        client, messages = served.open(group=number % 4), [said(str(number), "user")]
        for _ in range(2):
            messages += [ask(client, messages).choices[0].message, said("again", "user")]
        served.end(client, number)

    with ThreadPoolExecutor(32) as threads:
        list(threads.map(episode, range(32)))
    found = {
        each.reward: (each.group, trained_text(each)) for each in Episode.from_experiences(replay.load(served.folder))
    }
    assert found == {number: (number % 4, f"{number}<|im_end|>" * 2) for number in range(32)}


def test_settings_are_applied_and_recorded_unless_the_run_imposes_its_own(serve):
    served = serve(sampler := Script("a STOP", "<tool_call>{", call("add") * 2, call("add"), "b..."), imposed=["top_k"])
    client, own = served.open(), {"temperature": 0.5, "presence_penalty": 0.1, "logit_bias": {"7": 2}}
    with pytest.warns(ReplayWarning, match="its own top_k"):
        [choice] = ask(
            client, **own, stop="STOP", max_tokens=9, logprobs=True, user="u", extra_body={"top_k": 3}
        ).choices
    assert choice.message.content == "a " and [each.token for each in choice.logprobs.content] == list("a STOP")
    assert (sampler.requests[0].max_new_tokens, sampler.requests[0].stop) == (9, ["STOP"])
    assert ask(client, tools=[ADD]).choices[0].message.content == "<tool_call>{"
    assert len(ask(client, tools=[ADD], parallel_tool_calls=False).choices[0].message.tool_calls) == 1
    assert ask(client, tools=[ADD], tool_choice="none").choices[0].message.content == call("add")
    assert ask(client, max_tokens=10**9).choices[0].finish_reason == "length"
    assert served.end(client).experiences[0].sampling == Sampling(0.5, 50, presence_penalty=0.1, logit_bias={7: 2})
    assert sampler.requests[-1].max_new_tokens == 64


def test_what_cannot_be_replayed_is_refused_by_name_and_costs_the_episode_nothing(serve):
    served = serve(sampler := Script("a"))
    client, sampler.context_length = served.open(), 100
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}
    broken = {"role": "assistant", "tool_calls": [{"function": {"name": "add", "arguments": "{"}}]}
    refused = [
        *({"n": 2}, {"response_format": {"type": "json_object"}}, {"tool_choice": "required"}, {"top_logprobs": 5}),
        *({"guided_regex": "a+"}, {"temperature": -1}, {"top_p": "high"}, {"logit_bias": {"999999": 1}}, {"stop": ""}),
        *({"chat_template_kwargs": {"enable_thinking": False}}, {"tools": [{"type": "web_search"}]}),
        *({"messages": each} for each in ([], [image], [*ASK, said("a")], [broken, *ASK], [said("a" * 99, "user")])),
    ]
    for fields in refused:
        with pytest.raises(openai.BadRequestError) as raised:
            ask(client, extra_body=fields)
        assert [raised.value.param] == list(fields) and raised.value.param in raised.value.body["message"]
    assert raised.value.code == "context_length_exceeded"
    for body in (b"{", b"[]", b"\xff", b"[" * 10**5):
        assert served.post("/v1/chat/completions", client.api_key, content=body).status_code == 400
    for body in (b" " * (MAX_BODY_BYTES + 1), iter([b" " * MAX_BODY_BYTES, b" "])):
        assert served.post("/v1/chat/completions", client.api_key, content=body).status_code == 413
    assert "/v1/chat/completions" in served.post("/v1/responses", client.api_key).json()["error"]["message"]
    ask(client)
    for body in (b"{}", b'{"reward": "1"}', b'{"reward": true}', b'{"reward": NaN}', b'{"reward": 1e39}'):
        assert served.post("/episodes/end", client.api_key, content=body).status_code == 400
    assert not served.end(client).truncated and len(sampler.requests) == 1


def test_unknown_and_ended_keys_get_401(serve):
    served = serve(Script("a"))
    ask(client := served.open())
    served.end(client)
    for key in ("guess", client.api_key):
        for request in (ask, lambda each: each.models.list()):
            with pytest.raises(openai.AuthenticationError):
                request(client.with_options(api_key=key))
        assert served.post("/episodes/end", key, json={"reward": 1}).status_code == 401
    assert served.post("/v1/chat/completions").status_code == 401
    assert served.post("/episodes", headers={"Origin": "http://site.example"}).status_code == 403


def test_beyond_loopback_opening_an_episode_needs_the_admin_key(serve, tmp_path):
    with pytest.raises(ReplayError, match="REPLAY_ADMIN_KEY"):
        check_place(tmp_path, "0.0.0.0", None)
    served = serve(Script(), admin_key="secret")
    assert [served.post("/episodes", key).status_code for key in (None, "wrong", "secret")] == [401, 401, 200]
    assert served.post("/episodes", served.post("/episodes", "secret").json()["key"]).status_code == 401


def test_an_episode_that_could_not_be_written_can_be_ended_again(serve):
    served = serve(Script("a"))
    ask(client := served.open())
    served.folder.rmdir()
    served.folder.touch()
    assert served.post("/episodes/end", client.api_key, json={"reward": 1}).status_code == 507
    served.folder.unlink()
    assert trained_text(served.end(client)) == "a<|im_end|>"


def test_an_idle_episode_is_dropped_and_counted(serve):
    served = serve(Script(), timeout=0.05)
    client = served.open()
    wait_until(lambda: served.recording.counts["dropped"])
    assert served.post("/episodes/end", client.api_key, json={"reward": 1}).status_code == 401


def agent(base_url, api_key, messages, how):
    client = CLIENT.with_options(base_url=base_url, api_key=api_key)
    for _ in range(2 * (how != "silent")):
        messages += [ask(client, messages, temperature=0, seed=1).choices[0].message, said("more", "user")]
    return 1 / (how != "raises")


def test_the_trainer_plays_an_agent_with_its_own_settings_and_drops_those_that_fail():
    rows, sampler = [{"how": how} for how in ("fine", "fine", "raises", "silent")], Script(lambda _: "a")
    with pytest.warns(ReplayWarning):
        played, metrics = play(sampler, f"rollout.agent={__name__}:agent", rows=rows)
    assert [each and each.own_reward for each in played] == [1, 1, None, None]
    assert [each["content"] for each in played[0].completion] == ["a", "more", "a"] and played[0].prompt == ASK
    assert WORDS.decode(played[0].experience.tokens).count("<|im_start|>assistant\na<|im_end|>") == 2
    assert {each.sampling for each in sampler.requests} == {Sampling()}
    assert len({each.seed for each in sampler.requests}) == 6
    assert [metrics[f"rollout/{key}"] for key in ("environment_failures", "overridden_settings")] == [2, 12]


def test_a_lost_server_stops_the_run_and_is_not_blamed_on_the_agent():
    def gone(_):
        raise ReplayError("The server is gone.")

    with pytest.warns(ReplayWarning), pytest.raises(ReplayError, match="server is gone"):
        play(Script(gone), f"rollout.agent={__name__}:agent", rows=[{"how": "fine"}])
