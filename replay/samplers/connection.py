"""HTTP to one server: concurrency, time-outs, bounded retries, and errors that never show the API key."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import CancelledError
from threading import Lock, Thread
from typing import Any, TypeVar

import httpx
import orjson
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_exponential

from replay.errors import ReplayError
from replay.samplers.config import ServerConfig

Result = TypeVar("Result")

FIRST_DELAY = 1.0
LONGEST_DELAY = 30.0


class Transient(Exception):
    """A failure that another attempt may not meet."""


class Refused(ReplayError):
    """The server understood the request and will not carry it out."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


class Connection:
    """Runs requests on an event loop of its own, so any thread, a notebook's too, can wait for them or cancel them."""

    def __init__(self, config: ServerConfig, engine: str, default_url: str, on_retry: Callable[[], None]) -> None:
        url = (config.url or default_url).rstrip("/").removesuffix("/v1")
        self.name = f"{engine} at {url}"
        self._config = config
        self._on_retry = on_retry
        self._key = _read_key(config.api_key_env)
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
        self._loop = asyncio.new_event_loop()
        self._thread = Thread(target=self._loop.run_forever, name="sampler-http", daemon=True)
        self._thread.start()
        self._closed, self._lock = False, Lock()

    def run(self, work: Coroutine[Any, Any, Result]) -> Result:
        """Wait for `work`. An exception from a signal handler cancels it and passes through."""
        with self._lock:  # work that reached the loop after another thread's `close` would never end
            if self._closed:
                work.close()
                raise ReplayError("The sampler was closed.")
            future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        except CancelledError:
            raise ReplayError("The sampler was closed.") from None
        finally:
            future.cancel()

    def call(self, path: str, body: dict[str, Any] | None = None, *, expect_json: bool = True) -> Any:
        """GET, or POST if there is a body, with retries. Fails unless the reply reports success."""
        try:
            reply = self.run(self.with_retries(self.send, path, body, expect_json=expect_json))
        except Transient as error:
            raise self.gave_up(error) from None
        if isinstance(reply, dict) and (reply.get("success") is False or reply.get("error")):
            raise ReplayError(f"{self.name} reported that {path} failed: {self.quote(orjson.dumps(reply).decode())}")
        return reply

    async def with_retries(self, attempt: Callable[..., Awaitable[Result]], *args: Any, **kwargs: Any) -> Result:
        """Run `attempt` until it raises no `Transient`, or the retries are spent."""
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(Transient),
            stop=stop_after_attempt(self._config.retries + 1),
            wait=wait_exponential(multiplier=FIRST_DELAY, max=LONGEST_DELAY),
            before_sleep=lambda _: self._on_retry(),
            reraise=True,
        )
        # The slot is held through the pauses, so an overloaded server gets fewer requests and not others.
        async with self._slots:
            return await retrying(attempt, *args, **kwargs)

    async def send(self, path: str, body: dict[str, Any] | None = None, *, expect_json: bool = True) -> Any:
        """Make one attempt. Raises `Transient` or `Refused`."""
        try:
            async with asyncio.timeout(self._config.timeout):
                if body is None:
                    response = await self._client.get(path)
                else:
                    headers = {"Content-Type": "application/json"}
                    response = await self._client.post(path, content=orjson.dumps(body), headers=headers)
        except TimeoutError:
            raise Transient(f"{path} gave no reply in {self._config.timeout:g} s (sampler.server.timeout)") from None
        except httpx.RequestError as error:
            raise Transient(f"the connection for {path} failed ({type(error).__name__})") from None
        self._check_status(path, response)
        if not expect_json or not response.content:
            return None
        try:
            return orjson.loads(response.content)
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
            if self._closed:
                return
            self._closed = True
        asyncio.run_coroutine_threadsafe(self._cancel_all(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _cancel_all(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._client.aclose()

    def _check_status(self, path: str, response: httpx.Response) -> None:
        status = response.status_code
        if response.is_success:
            return
        answer = f"{path} answered {status}: {self.quote(response.text)}"
        if status >= 500 or status in (408, 429):
            raise Transient(answer)
        advice = f" Put the server's API key in ${self._config.api_key_env}." if status == 401 else ""
        raise Refused(f"{self.name}: {answer}.{advice}", status)


def _read_key(variable: str) -> str:
    key = os.environ.get(variable, "").strip()
    if not (key.isascii() and key.isprintable()):  # the HTTP library would quote it in its own error
        raise ReplayError(f"The API key in ${variable} holds characters that cannot be sent in an HTTP header.")
    return key
