"""One engine's server, as a sampler needs it."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, ClassVar

from replay.errors import ReplayError
from replay.rollouts import Experience, Sampling, decode
from replay.samplers.base import Request
from replay.samplers.config import SamplerConfig
from replay.samplers.connection import Client, Connection, Transient

FIRST_LABEL = "default"
_HEALTH_SECONDS = 30.0


@dataclass(frozen=True)
class Wanted:
    """What holds for every request of a run."""

    config: SamplerConfig
    model_config: Any
    stop_token_ids: Sequence[int]
    routes: bool


class Server(Connection, ABC):
    """`inspect` fills in the context length, and `take_over` the other attributes."""

    default_url: ClassVar[str]
    generate_path: ClassVar[str]
    health_path: ClassVar[str]
    label_path: ClassVar[str]
    finish_field: ClassVar[tuple[str | int, ...]]
    adapter_flags: ClassVar[str]
    adapter_paths: ClassVar[tuple[str, str]]

    context_length: int
    workers: int
    """The processes that receive a broadcast."""
    quantisation: str | None
    adapter_rank: int
    """The largest that it can load; 0 if it takes no adapters."""
    adapter_targets: Sequence[str] | None = None
    """The layers that it would adapt, if it leaves others out without saying so."""
    first_label: str
    """The label of its weights when it was inspected."""

    def __init__(self, client: Client, url: str, wanted: Wanted) -> None:
        super().__init__(client, url)
        self._wanted = wanted

    @abstractmethod
    async def inspect(self) -> None:
        """Read what the server can sample, and name any flag that it lacks. This changes nothing there."""

    @abstractmethod
    async def take_over(self) -> None:
        """Read how it can take weights, and resume it if a run that died during a push has left it paused."""

    @abstractmethod
    def payload(self, request: Request, adapter: str | None) -> dict[str, Any]:
        """Build the body to send. Raises if this server cannot sample and record as asked."""

    @abstractmethod
    async def pause(self, keeps_samples: bool) -> None:
        """Stop generating. Samples that are kept go on later, on the keys and values that they have computed."""

    @abstractmethod
    async def resume(self, keeps_samples: bool) -> None:
        """Generate again. The prefix cache is cleared first, unless samples that hold parts of it were kept."""

    @abstractmethod
    async def set_label(self, label: str) -> None: ...

    @abstractmethod
    async def load_folder(self, folder: Path) -> None: ...

    @abstractmethod
    async def checksums(self) -> dict[str, str]:
        """A hash of each worker's tensors, by `worker:name`. Empty if the server gives none."""

    async def label(self) -> str:
        return str(self.field(await self.call(self.label_path), "weight_version"))

    async def is_alive(self) -> bool:
        try:
            async with asyncio.timeout(_HEALTH_SECONDS):
                await self.send(self.health_path, expect_json=False)
        except (Transient, TimeoutError):
            return False
        return True

    def decode(self, reply: Any, **known: Any) -> Experience:
        (experience,) = decode(reply, config=self._wanted.model_config, **known)
        return experience

    def on_other_weights(self, found: str, pushed: str) -> str:
        return (
            f"{self.name} is on weights {self.quote(found)}, but version {pushed} was pushed. "
            "It has restarted, another run is using it, or the URL leads to several servers."
        )

    def lacks_routes(self) -> ReplayError:
        return ReplayError(
            f"{self.name} returns no routed experts. Start it with --enable-return-routed-experts, "
            "or set sampler.routes=false."
        )

    def _wants_support(self, sampling: Sampling) -> bool:
        wanted = self._wanted.config.support and sampling.truncates
        if wanted and sampling.top_k is None:
            raise ReplayError(
                f"{self.engine} records the support only when top_k is set. Add a top_k that top_p and min_p rarely "
                "reach, such as 512, or set sampler.support=false."
            )
        return wanted

    def _sampling_fields(self, sampling: Sampling) -> dict[str, Any]:
        """Spell out every setting: an engine may fill an omitted one from the checkpoint's generation config."""
        return asdict(sampling) | {
            "top_k": sampling.top_k or -1,
            "logit_bias": {str(token): bias for token, bias in dict(sampling.logit_bias).items()} or None,
            "stop_token_ids": self._wanted.stop_token_ids,
            "n": 1,
        }
