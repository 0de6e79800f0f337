"""`replay record` in this process, in front of each kind of sampler."""

import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from threading import main_thread

import pytest

import replay
from replay.agents.recording import Recording
from replay.cli import main
from tests.agents.scripts import ASK
from tests.agents.test_endpoint import CLIENT, HTTP, ask, said
from tests.agents.test_learning import assert_exact
from tests.models import tiny_model
from tests.samplers.servers import FakeSglang, FakeVllm
from tests.trainers.runs import ascii_tokenizer


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model, folder = tiny_model(num_hidden_layers=2), tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    ascii_tokenizer().save_pretrained(folder)
    return model, folder


def two_turns(url):
    HTTP.post(f"{url}/episodes")  # One that never ends.
    key = HTTP.post(f"{url}/episodes").json()["key"]
    client = CLIENT.with_options(base_url=f"{url}/v1", api_key=key)
    ask(client, [*ASK, ask(client, top_p=0.9).choices[0].message, said("more", "user")], top_p=0.9)
    return HTTP.post(f"{url}/episodes/end", json={"reward": 1}, headers={"Authorization": f"Bearer {key}"}).json()


@pytest.mark.parametrize("kind", [None, FakeVllm, FakeSglang])
def test_episodes_keep_routes_and_supports_from_any_sampler(saved, tmp_path, monkeypatch, capsys, kind):
    (model, folder), serve, ended = saved, Recording.serve, []
    with ExitStack() as held:
        thread = held.enter_context(ThreadPoolExecutor(1))

        def serve_one_episode(recording):
            ended.append(thread.submit(two_turns, recording.url))
            ended[0].add_done_callback(lambda _: signal.pthread_kill(main_thread().ident, signal.SIGTERM))
            serve(recording)

        monkeypatch.setattr(Recording, "serve", serve_one_episode)
        held.callback(signal.signal, signal.SIGTERM, signal.getsignal(signal.SIGTERM))
        server = kind and held.enter_context(kind(model))
        sampler = ["--url", server.url] if server else ["--precision", "fp32"]
        with pytest.raises(SystemExit, match="0"):
            main(f"record --model {folder} --output {tmp_path} --port 0 --max-new-tokens 3 --top-k 8".split() + sampler)
    [sequence] = replay.load(tmp_path)
    assert ended[0].result() == {"id": sequence.episode, "turns": 2, "sequences": 1}
    assert sequence.sampling == replay.Sampling(top_k=8, top_p=0.9)
    assert "Saved 1 episodes, and dropped 1" in capsys.readouterr().out
    assert_exact(model, [sequence])
    assert not server or {path for path, body in server.calls if body is not None} == {server.generate_path}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--url http://127.0.0.1:1 --precision fp32", "--precision is the embedded sampler's"),
        ("--url localhost", "http://HOST:PORT"),
        ("--template-options [1]", "takes a JSON object"),
        ("--top-p 2", "top_p must be"),
        ("--host 0.0.0.0", "REPLAY_ADMIN_KEY"),
    ],
)
def test_bad_options_are_refused_before_the_model_loads(tmp_path, capsys, monkeypatch, options, message):
    monkeypatch.delenv("REPLAY_ADMIN_KEY", raising=False)
    with pytest.raises(SystemExit, match="2"):
        main(f"record --model {tmp_path / 'absent'} --output {tmp_path} {options}".split())
    assert message in capsys.readouterr().err
