"""A run's servers: which of them hold the current weights, and which gets a request."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Iterable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from replay.distributed import rank
from replay.errors import ReplayError, warn_once
from replay.samplers.connection import Client
from replay.samplers.engines.base import Server

S = TypeVar("S", bound=Server)

_MOST_GROUPS = 2**16
_PARTING_SECONDS = 2.0


class Fleet(Generic[S]):
    """Each rank balances its own requests, and notices for itself that a server is gone. Rank 0 alone pushes.

    Attributes:
        serving: those that get this rank's requests.
        receiving: those that get the push under way.
        load: this rank's requests at each.
    """

    def __init__(self, client: Client, servers: list[S]) -> None:
        self.client, self.servers = client, servers
        self.serving, self.receiving = list(servers), list(servers)
        self.load: Counter[S] = Counter()
        self._homes: dict[Hashable, S] = {}
        self._turn = rank()

    def pick(self, group: Hashable) -> S:
        """The server that has the group's prefix in its cache, or else the least busy one."""
        serving, homes = self.serving, self._homes
        if (home := homes.get(group)) not in serving or home is None:
            self._turn = (self._turn + 1) % len(serving)
            home = homes[group] = min(serving[self._turn :] + serving[: self._turn], key=self.load.__getitem__)
            if len(homes) > _MOST_GROUPS:
                del homes[next(iter(homes))]
        return home

    def serve_from(self, servers: list[S]) -> None:
        """Begin a version. No cache holds anything of it yet, so any group may go anywhere."""
        self.serving, self._homes = servers, {}

    def leave_out(self, server: S, cause: ReplayError) -> None:
        """Send `server` no requests until a push reaches it. Raises `cause` if no other is left."""
        self.serving = _without(self.serving, server, cause)

    def start(self, call: Callable[[S], Awaitable[Any]]) -> list[Future[Any]]:
        """Begin a call to each receiving server. `client.results` waits for them."""
        return [self.client.submit(call, server) for server in self.receiving]

    def each(self, call: Callable[[S], Awaitable[Any]]) -> dict[S, Any]:
        """Call all receiving servers at once. One that has died is left out; any other failure is raised."""
        results = {}

        async def attempt(server: S) -> None:
            try:
                results[server] = await call(server)
            except ReplayError as error:
                if len(self.receiving) == 1 or await server.is_alive():
                    raise
                self.receiving = _without(self.receiving, server, error)

        self.client.results(self.start(attempt))
        return results

    def tidy(self, servers: Iterable[S], path: str, body: dict[str, Any]) -> None:
        """Make a call whose outcome does not matter, and do not wait long for it."""

        async def attempt(server: S) -> None:
            call = asyncio.wait_for(server.send(path, body, expect_json=False), _PARTING_SECONDS)
            await asyncio.gather(call, return_exceptions=True)

        self.client.run(attempt, [(server,) for server in servers])


def _without(servers: list[S], server: S, cause: ReplayError) -> list[S]:
    if not (others := [each for each in servers if each is not server]):
        raise cause from None
    warn_once(f"{cause} The run goes on without it until a push reaches it. sampler/servers counts those in use.")
    return others
