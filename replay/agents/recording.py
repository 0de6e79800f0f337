"""What `replay record` adds to the endpoint: paths that open and end episodes, and the folder that keeps them."""

import asyncio
import ipaddress
import os
import secrets
import time
from collections import Counter
from collections.abc import Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import Field

from replay.agents.conversation import Chat, Conversation
from replay.agents.driver import Driver
from replay.agents.endpoint import Endpoint, Request, Response, as_json, bearer, read_body
from replay.agents.sessions import Session, Terms
from replay.agents.wire import Body, Refusal, Text, read_json, validated
from replay.errors import ReplayError
from replay.io import atomic_file
from replay.rollouts import Episode, save

ADMIN_KEY_VARIABLE = "REPLAY_ADMIN_KEY"
MOST_OPEN_EPISODES = 2**14


class _Opening(Body):
    group: Text | int | None = None
    info: dict[str, Any] = Field(default_factory=dict)


class _Ending(Body):
    reward: float = Field(ge=-3e38, le=3e38)
    info: dict[str, Any] = Field(default_factory=dict)


class _Open(NamedTuple):
    session: Session
    opening: _Opening
    held: AsyncExitStack


def check_place(folder: Path, host: str, admin_key: str | None) -> None:
    """Refuse what would otherwise fail, or be open to anyone, only after the model has loaded."""
    try:
        is_loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = False
    if not (is_loopback or admin_key):
        raise ReplayError(f"Others can reach {host}, so opening an episode needs a key. Set ${ADMIN_KEY_VARIABLE}.")
    with atomic_file(probe := folder / f".{secrets.token_hex(8)}"):
        pass
    probe.unlink()


class Recording:
    """Writes each finished episode to a file of its own in `folder`. One that is idle for `timeout` seconds is dropped.

    `say` is given a line for each episode that ends.
    """

    def __init__(
        self,
        driver: Driver,
        chat: Chat,
        terms: Terms,
        folder: Path,
        *,
        host: str = "127.0.0.1",
        port: int = 0,
        admin_key: str | None = None,
        timeout: float = 3600.0,
        say: Callable[[str], object] = lambda _: None,
    ) -> None:
        check_place(folder, host, admin_key)
        self.counts: Counter[str] = Counter()
        self._driver, self._chat, self._terms, self._folder = driver, chat, terms, folder
        self._admin_key, self._timeout, self._say = admin_key, timeout, say
        self._open: dict[str, _Open] = {}
        self._ending: set[str] = set()
        self._endpoint = Endpoint(driver.loop, host, port, {"/episodes": self._begin, "/episodes/end": self._end})
        self.url = self._endpoint.url

    def serve(self) -> None:
        """Sample on this thread until it is interrupted or the driver is closed."""
        try:
            self._driver.run(self._keep_watch())
        finally:
            self._endpoint.close()

    async def _begin(self, request: Request) -> Response:
        if self._admin_key and not secrets.compare_digest(bearer(request).encode(), self._admin_key.encode()):
            raise Refusal(401, f"Opening an episode needs the key in ${ADMIN_KEY_VARIABLE} as the bearer token.")
        if not self._admin_key and "origin" in request.headers:  # Any site that the user visits can post to loopback.
            raise Refusal(403, f"A web page may open episodes only with a key. Set ${ADMIN_KEY_VARIABLE}.")
        opening = validated(_Opening, read_json(await read_body(request)))
        if len(self._open) >= MOST_OPEN_EPISODES:
            raise Refusal(429, f"{MOST_OPEN_EPISODES} episodes are open, which is the limit. End some.")
        session = Session(self._driver, Conversation(self._chat, secrets.randbits(63)), self._terms, self.counts)
        key, held = self._endpoint.open(session), AsyncExitStack()
        self._open[key] = _Open(session, opening, held)
        await held.enter_async_context(self._driver.playing())
        return as_json({"key": key})

    async def _end(self, request: Request) -> Response:
        self._endpoint.session(request)
        ending, key = validated(_Ending, read_json(await read_body(request))), bearer(request)
        conversation = self._endpoint.session(request).conversation
        if key in self._ending:
            raise Refusal(409, "The episode is being saved already.")
        session, opening, _ = self._open[key]
        name = f"{time.time_ns()}-{conversation.seed:016x}" if conversation.turns else None
        sequences = 0
        if name is not None:
            info = {**opening.info, **ending.info, **session.transcript()}
            episode = conversation.episode(name, group=opening.group, reward=ending.reward, info=info)
            sequences = len(episode.experiences)
            self._ending.add(key)
            try:
                await asyncio.to_thread(self._save, episode)
            except (ReplayError, OSError) as error:
                raise Refusal(507, f"{error} The episode is still open, and can be ended again.") from None
            finally:
                self._ending.remove(key)
            self._say(f"Saved {name}: reward {ending.reward:g}, {conversation.turns} turns, {sequences} sequences")
        await self._close(key, "saved" if name else "dropped")
        return as_json({"id": name, "turns": conversation.turns, "sequences": sequences})

    def _save(self, episode: Episode) -> None:
        save(episode.experiences, self._folder / f"{episode.id}.arrow")
        descriptor = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)  # The file's name is on the disk only after this.
        finally:
            os.close(descriptor)

    async def _close(self, key: str, outcome: str) -> None:
        self._endpoint.end(key)
        self.counts[outcome] += 1
        await self._open.pop(key).held.aclose()

    async def _keep_watch(self) -> None:
        """Drop episodes as they fall idle, and at the end all that are open."""
        try:
            while True:
                await asyncio.sleep(min(self._timeout / 2, 60))
                for key in self._open.keys() - self._ending:
                    session = self._open[key].session
                    if time.monotonic() - session.last_used > self._timeout and not session.is_waiting:
                        self._say(f"Dropped an episode that was idle for {self._timeout:g} s (--episode-timeout)")
                        await self._close(key, "dropped")
        finally:
            for key in self._open.keys() - self._ending:
                await self._close(key, "dropped")
