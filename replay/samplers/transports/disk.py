"""A checkpoint in a folder that the servers can read."""

from pathlib import Path
from typing import Any

from torch import nn

from replay.distributed import on_main_rank
from replay.errors import ReplayError
from replay.samplers.transports.base import ModelTransport, Source
from replay.samplers.weights import write_checkpoint


class Disk(ModelTransport):
    """The servers go on sampling while it is written."""

    name = "disk"

    @classmethod
    def obstacle(cls, server: Any, policy: nn.Module) -> str | None:
        return None

    def _send(self, source: Source, label: str, has_newcomers: bool) -> int:
        folder = self._folder / f"version-{label}"
        size = write_checkpoint(source(), self._export, folder)
        on_main_rank(lambda: self._load(folder))
        self.delete_files(keep=(folder.name,))
        return size

    def _load(self, folder: Path) -> None:
        self._pause()
        try:
            self._fleet.each(lambda server: server.load_folder(folder))
        except ReplayError as error:
            raise ReplayError(
                "The weights did not load. The server must serve the policy's architecture and be able to read "
                f"{folder} (sampler.server.weights_dir). {error}"
            ) from None
