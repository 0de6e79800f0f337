"""Streams and SDK objects, with the real `openai` package against a loopback server that plays back captures."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice

import httpx
import openai
import pytest

import replay
from replay import ReplayError, ReplayWarning
from replay.rollouts import Recorder
from tests.rollouts import payloads as p
from tests.rollouts.captures import capture
from tests.rollouts.payloads import assert_same


class PlayBack(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        request, body = capture("mask/" + self.path.split("/")[1])
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if request.get("stream") else "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url():
    with ThreadingHTTPServer(("127.0.0.1", 0), PlayBack) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def expected(name):
    request, body = capture(f"mask/{name}")
    return replay.decode(body, request=request)


def sdk_call(client, name):
    """The SDK's method for a capture, and its keyword arguments."""
    request, _ = capture(f"mask/{name}")
    known = {key: request.pop(key) for key in ("model", "messages", "prompt", "stream", "n") if key in request}
    create = client.chat.completions.create if "messages" in known else client.completions.create
    return create, {**known, "extra_body": request}


def sdk_client(url, name, asynchronous=False):
    # The environment's proxy settings must not send loopback requests elsewhere.
    if asynchronous:
        return openai.AsyncOpenAI(
            base_url=f"{url}/{name}", api_key="none", http_client=openai.DefaultAsyncHttpxClient(trust_env=False)
        )
    return openai.OpenAI(
        base_url=f"{url}/{name}", api_key="none", http_client=openai.DefaultHttpxClient(trust_env=False)
    )


@pytest.mark.parametrize(
    "name",
    ["chat_n4_t0.7_trunc", "chat_stream_n2", "completions_two_prompts_n2", "completions_echo", "completions_stream"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:A request leaves out")
def test_sdk_objects_decode_like_their_bytes(url, name):
    with sdk_client(url, name) as client:
        create, arguments = sdk_call(client, name)
        assert_same(replay.decode(create(**arguments), request=arguments), expected(name))


def test_an_sdk_stream_closed_early_is_unfinished(url):
    with sdk_client(url, "chat_stream") as client:
        create, arguments = sdk_call(client, "chat_stream")
        with Recorder(stream := create(**arguments), request=arguments) as recorder:
            text = "".join(chunk.choices[0].delta.content for chunk in islice(recorder, 3))
    assert (text, stream.response.is_closed) == ("15", True)
    with pytest.warns(ReplayWarning, match="cut off"):
        (experience,) = recorder.experiences()
    assert (experience.finish_reason, experience.tokens[-2:].tolist()) == ("unfinished", [35, 39])


def test_an_asynchronous_sdk_stream(url):
    async def record():
        async with sdk_client(url, "chat_stream_n2", asynchronous=True) as client:
            create, arguments = sdk_call(client, "chat_stream_n2")
            stream = await create(**arguments)
            with pytest.raises(ReplayError, match="Recorder"):
                replay.decode(stream)
            async with Recorder(stream, request=arguments) as recorder:
                assert all([chunk.object == "chat.completion.chunk" async for chunk in recorder])
        return recorder.experiences()

    assert_same(asyncio.run(record()), expected("chat_stream_n2"))


def test_http_lines_and_whole_http_responses_keep_routes_and_masks(url):
    request, _ = capture("mask/generate_stream_n2")
    with httpx.Client(base_url=url, trust_env=False) as client:
        whole = client.post("/generate_stream_n2", json=request)
        with client.stream("POST", "/generate_stream_n2", json=request) as response:
            recorder = Recorder(response.iter_lines(), request=request, require=["routes", "support"])
            assert list(recorder) == whole.text.splitlines()
    assert_same(recorder.experiences(), expected("generate_stream_n2"))
    assert_same(replay.decode(whole, request=request), expected("generate_stream_n2"))


@pytest.mark.parametrize("size", [1, 7, 4096])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_bytes_may_be_cut_anywhere(size, line_end):
    events = [{**event, "text": 'é data: {"a"} ✓'} for event in p.sglang_events(incremental=True)]
    body = (": keep-alive\n\n" + p.sse(events).replace("\\u00e9", "é")).encode().replace(b"\n", line_end)
    pieces = [body[start : start + size] for start in range(0, len(body), size)]
    recorder = Recorder(pieces, request=p.sglang_request(), config=p.CONFIG)
    assert b"".join(recorder) == body
    assert_same(recorder.experiences(), replay.decode(p.sglang_item(), request=p.sglang_request(), config=p.CONFIG))


def test_bad_data_never_interrupts_the_consumer():
    chunks = [p.vllm_response(finish_reason=None), {"error": {"message": "engine died"}}, "data: [DONE]"]
    recorder = Recorder(chunks, request=p.vllm_request())
    assert all(passed is chunk for passed, chunk in zip(recorder, chunks, strict=True))
    with pytest.raises(ReplayError, match="engine died"):
        recorder.experiences()


def test_a_dropped_connection_reaches_the_consumer_and_leaves_what_arrived():
    def stream():
        yield p.sglang_events(incremental=True)[0]
        raise ConnectionError

    recorder = Recorder(stream(), request=p.sglang_request(return_routed_experts=True))
    with pytest.raises(ConnectionError):
        list(recorder)
    with pytest.warns(ReplayWarning, match="cut off"):
        (experience,) = recorder.experiences()
    assert (experience.finish_reason, p.rows_of(experience.support)) == ("unfinished", [[7, 4]])
