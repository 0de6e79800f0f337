"""HTTP to servers: time-outs, bounded retries, and errors that never show a key."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, CancelledError, Future, wait
from threading import Lock, Thread
from typing import Any, ClassVar

import httpx
import orjson
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from replay.errors import ReplayError
from replay.samplers.config import ServerConfig

FIRST_DELAY = 1.0
LONGEST_DELAY = 30.0
_POLL_SECONDS = 0.1


class Transient(Exception):
    """A failure that another attempt may not meet."""


class Client:
    """Runs requests on an event loop of its own, so any thread, a notebook's too, can wait for them or cancel them."""

    def __init__(self, config: ServerConfig, count: Callable[[str], Any]) -> None:
        """`count` is told of each retry."""
        self.config, self._count = config, count
        self.api_key, self.admin_key = _read_key(config.api_key_env), _read_key(config.admin_key_env)
        self.http = httpx.AsyncClient(
            timeout=None,  # `send` limits the whole exchange, not each read
            # Connections are not reused: they would idle through a training step and be found closed.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,  # a cluster's proxy is for the outside world, and should not see the key
        )
        self._loop, self._closing, self._lock = asyncio.new_event_loop(), asyncio.Event(), Lock()
        self._thread = Thread(target=self._serve, name="sampler-http", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # it cancels the tasks that are left
            runner.run(self._closing.wait())

    def submit(self, work: Callable[..., Any], *args: Any) -> Future[Any]:
        with self._lock:  # work that reached the loop during another thread's `close` would never end
            if self._closing.is_set():
                raise _closed()
            return asyncio.run_coroutine_threadsafe(work(*args), self._loop)

    def results(self, futures: list[Future[Any]], unless: Iterable[Future[Any]] = ()) -> list[Any]:
        """Wait for all. A failure, here or in `unless`, a signal handler's exception or `close` cancels the rest."""
        try:
            waiting = set(futures)
            while waiting:  # Not in one call, which a cancelled future does not end.
                done, waiting = wait(waiting, _POLL_SECONDS, FIRST_EXCEPTION)
                for future in (*done, *(each for each in unless if each.done())):
                    future.result()
                if waiting and self._closing.is_set():
                    raise _closed()
            return [future.result() for future in futures]
        except CancelledError:
            raise _closed() from None
        finally:
            for future in futures:
                future.cancel()

    def run(self, work: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Await `work(*args)` for all `calls` at once."""
        return self.results([self.submit(work, *args) for args in calls])

    async def run_async(self, work: Callable[..., Any], *args: Any) -> Any:
        """Await `work(*args)` from another event loop. Cancelling the caller cancels it."""
        try:
            return await asyncio.wrap_future(self.submit(work, *args))
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            raise _closed() from None

    async def with_retries(self, attempt: Callable[..., Any], *args: Any) -> Any:
        """Run `attempt` until it raises no `Transient`, or the retries are spent."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(Transient),
            stop=stop_after_attempt(self.config.retries + 1),
            wait=wait_exponential(multiplier=FIRST_DELAY, max=LONGEST_DELAY),
            before_sleep=lambda _: self._count("retries"),
            reraise=True,
        )
        return await retrying(attempt, *args)

    def close(self) -> None:
        """Cancel what is in flight. The engines stop generating for a client that has gone."""
        with self._lock:
            if not self._closing.is_set():
                self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()


class Connection:
    """Calls to one server."""

    engine: ClassVar[str]
    gates: ClassVar[Mapping[str, str]] = {}
    """The server's setting that each optional path needs."""

    def __init__(self, client: Client, url: str) -> None:
        self.url, self.name = url, f"{self.engine} at {url}"
        self._client = client
        try:
            self.host = httpx.URL(url).host
        except httpx.InvalidURL as error:
            raise ReplayError(f"sampler.server.url is not a usable address: {error}") from None

    def needs_admin_key(self, path: str) -> bool:
        return False

    async def call(
        self, path: str, body: dict[str, Any] | None = None, *, expect_json: bool = True, once: bool = False
    ) -> Any:
        """GET, or POST if there is a body. Fails unless the reply reports success.

        `once` is for calls that change weights: one that timed out may still be running, and a second kills SGLang.
        """
        arguments = path, body, expect_json
        try:
            reply = await (self.send(*arguments) if once else self._client.with_retries(self.send, *arguments))
        except Transient as error:
            raise (ReplayError(f"{self.name}: {error}. See its log.") if once else self.gave_up(error)) from None
        if isinstance(reply, dict) and (reply.get("success") is False or reply.get("error")):
            raise ReplayError(f"{self.name} reported that {path} failed: {self.quote(orjson.dumps(reply).decode())}")
        return reply

    async def send(self, path: str, body: dict[str, Any] | None = None, expect_json: bool = True) -> Any:
        """Make one attempt. Raises `Transient` if another may succeed."""
        client, timeout = self._client, self._client.config.timeout
        method, content = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        key = (self.needs_admin_key(path) and client.admin_key) or client.api_key
        headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
        try:
            async with asyncio.timeout(timeout):
                response = await client.http.request(method, self.url + path, content=content, headers=headers)
        except TimeoutError:
            raise Transient(f"{path} gave no reply in {timeout:g} s (sampler.server.timeout)") from None
        except httpx.RequestError as error:
            raise Transient(f"the connection for {path} failed ({type(error).__name__})") from None
        if not response.is_success:
            raise self._failure(path, response)
        try:
            return orjson.loads(response.content) if expect_json and response.content else None
        except orjson.JSONDecodeError:
            raise Transient(f"the reply to {path} was not JSON") from None

    def field(self, reply: Any, *path: str | int) -> Any:
        """Read a part of a reply that this engine always sends."""
        try:
            for step in path:
                reply = reply[step]
        except (LookupError, TypeError):
            raise ReplayError(
                f"A reply from {self.name} lacks {'.'.join(map(str, path))}. "
                f"Check that sampler.server.url leads to a recent {self.engine} server."
            ) from None
        return reply

    def gave_up(self, error: Transient) -> ReplayError:
        return ReplayError(
            f"Gave up on {self.name} after {self._client.config.retries + 1} attempts: {error}. Check that the server "
            "is running, that sampler.server.url points to it, and what its log says."
        )

    def quote(self, text: str) -> str:
        """Escape and shorten the server's words, and hide the keys, which some gateways repeat when they reject one."""
        for key in sorted(filter(None, (self._client.api_key, self._client.admin_key)), key=len, reverse=True):
            text = text.replace(key, "[API key]")
        return repr(text[:400])

    def _failure(self, path: str, response: httpx.Response) -> Exception:
        status, config = response.status_code, self._client.config
        answer = f"{path} answered {status}: {self.quote(response.text)}"
        if status >= 500 or status in (408, 429):
            return Transient(answer)
        if status in (403, 404) and path in self.gates and "does not exist" not in response.text:
            return ReplayError(f"{self.name} does not serve {path}. Start it with {self.gates[path]}.")
        advice = ""
        if self.needs_admin_key(path) and status in (401, 403):
            advice = f" Start the server with --admin-api-key, and put that key in ${config.admin_key_env}."
        elif status == 401:
            advice = f" Put the server's API key in ${config.api_key_env}."
        return ReplayError(f"{self.name}: {answer}.{advice}")


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):  # the HTTP library would quote it in its own error
        raise ReplayError(f"The API key in ${variable} has characters that no HTTP header can carry.")
    return key


def _closed() -> ReplayError:
    return ReplayError("The sampler was closed.")
