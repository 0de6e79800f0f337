"""HTTP to one server: concurrency, time-outs, bounded retries, and errors that never show the API key."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import CancelledError, Future
from threading import Lock, Thread
from typing import Any

import httpx
import orjson
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from replay.errors import ReplayError
from replay.samplers.config import ServerConfig

FIRST_DELAY = 1.0
LONGEST_DELAY = 30.0
_JSON = {"Content-Type": "application/json"}


class Transient(Exception):
    """A failure that another attempt may not meet."""


class Connection:
    """Runs requests on an event loop of its own, so any thread, a notebook's too, can wait for them or cancel them.

    `gates` names the server's setting that each optional path needs. `count` is told of each retry.
    """

    def __init__(
        self, config: ServerConfig, engine: str, default_url: str, gates: Mapping[str, str], count: Callable[[str], Any]
    ) -> None:
        url = (config.url or default_url).rstrip("/").removesuffix("/v1")
        self.name = f"{engine} at {url}"
        self._config, self._gates, self._count = config, gates, count
        self._key = os.environ.get(config.api_key_env, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):  # the HTTP library would quote it in its own error
            raise ReplayError(f"The API key in ${config.api_key_env} has characters that no HTTP header can carry.")
        self._slots = asyncio.Semaphore(config.concurrency)
        try:
            self._client = httpx.AsyncClient(
                base_url=url,
                headers={"Authorization": f"Bearer {self._key}"} if self._key else {},
                timeout=None,  # `send` limits the whole exchange, not each read
                # Connections are not reused: they would idle through a training step and be found closed.
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
                trust_env=False,  # a cluster's proxy is for the outside world, and should not see the key
            )
        except httpx.InvalidURL as error:
            raise ReplayError(f"sampler.server.url is not a usable address: {error}") from None
        self._loop, self._closing, self._lock = asyncio.new_event_loop(), asyncio.Event(), Lock()
        self._thread = Thread(target=self._serve, name="sampler-http", daemon=True)
        self._thread.start()

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:  # it cancels the tasks that are left
            runner.run(self._closing.wait())

    def run(self, work: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> list[Any]:
        """Await `work(*args)` for all `calls` at once. A failure, or a signal handler's exception, cancels the rest."""
        futures = [self._submit(work, *args) for args in calls]
        try:
            return [future.result() for future in futures]
        except CancelledError:
            raise ReplayError("The sampler was closed.") from None
        finally:
            for future in futures:
                future.cancel()

    async def run_async(self, work: Callable[..., Any], *args: Any) -> Any:
        """Await `work(*args)` from another event loop. Cancelling the caller cancels it."""
        try:
            return await asyncio.wrap_future(self._submit(work, *args))
        except asyncio.CancelledError:
            if (caller := asyncio.current_task()) and caller.cancelling():
                raise
            raise ReplayError("The sampler was closed.") from None

    def _submit(self, work: Callable[..., Any], *args: Any) -> Future[Any]:
        with self._lock:  # work that reached the loop during another thread's `close` would never end
            if self._closing.is_set():
                raise ReplayError("The sampler was closed.")
            return asyncio.run_coroutine_threadsafe(work(*args), self._loop)

    def call(self, path: str, body: dict[str, Any] | None = None, *, expect_json: bool = True) -> Any:
        """GET, or POST if there is a body, with retries. Fails unless the reply reports success."""
        try:
            (reply,) = self.run(self.with_retries, [(self.send, path, body, expect_json)])
        except Transient as error:
            raise self.gave_up(error) from None
        if isinstance(reply, dict) and (reply.get("success") is False or reply.get("error")):
            raise ReplayError(f"{self.name} reported that {path} failed: {self.quote(orjson.dumps(reply).decode())}")
        return reply

    async def with_retries(self, attempt: Callable[..., Any], *args: Any) -> Any:
        """Run `attempt` until it raises no `Transient`, or the retries are spent."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(Transient),
            stop=stop_after_attempt(self._config.retries + 1),
            wait=wait_exponential(multiplier=FIRST_DELAY, max=LONGEST_DELAY),
            before_sleep=lambda _: self._count("retries"),
            reraise=True,
        )
        # The slot is held through the pauses, so an overloaded server gets fewer requests and not others.
        async with self._slots:
            return await retrying(attempt, *args)

    async def send(self, path: str, body: dict[str, Any] | None = None, expect_json: bool = True) -> Any:
        """Make one attempt. Raises `Transient` if another may succeed."""
        method, content = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        try:
            async with asyncio.timeout(self._config.timeout):
                response = await self._client.request(method, path, content=content, headers=_JSON)
        except TimeoutError:
            raise Transient(f"{path} gave no reply in {self._config.timeout:g} s (sampler.server.timeout)") from None
        except httpx.RequestError as error:
            raise Transient(f"the connection for {path} failed ({type(error).__name__})") from None
        if not response.is_success:
            raise self._failure(path, response)
        try:
            return orjson.loads(response.content) if expect_json and response.content else None
        except orjson.JSONDecodeError:
            raise Transient(f"the reply to {path} was not JSON") from None

    def gave_up(self, error: Transient) -> ReplayError:
        return ReplayError(
            f"Gave up on {self.name} after {self._config.retries + 1} attempts: {error}. Check that the server is "
            "running, that sampler.server.url points to it, and what its log says."
        )

    def quote(self, text: str) -> str:
        """Escape and shorten the server's words, and hide the key, which some gateways repeat when they reject it."""
        return repr((text.replace(self._key, "[API key]") if self._key else text)[:400])

    def close(self) -> None:
        """Cancel what is in flight. The engines stop generating for a client that has gone."""
        with self._lock:
            if not self._closing.is_set():
                self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def _failure(self, path: str, response: httpx.Response) -> Exception:
        status = response.status_code
        answer = f"{path} answered {status}: {self.quote(response.text)}"
        if status >= 500 or status in (408, 429):
            return Transient(answer)
        if status in (403, 404) and path in self._gates:
            return ReplayError(f"{self.name} does not serve {path}. Start it with {self._gates[path]}.")
        advice = f" Put the server's API key in ${self._config.api_key_env}." if status == 401 else ""
        return ReplayError(f"{self.name}: {answer}.{advice}")
