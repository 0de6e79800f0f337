"""Checkpoints on disk for a server to load."""

import hashlib
import shutil
from pathlib import Path

import torch
from torch import Tensor, nn

from replay.errors import ReplayError
from replay.models.saving import writing_weights
from replay.samplers.config import ServerConfig
from replay.samplers.weights import base_model, empty_copy, merged_weights


class Staging:
    """One run's folder of pushed weights. It holds the version that the server has and, during a push, the next."""

    def __init__(self, config: ServerConfig, output_dir: Path) -> None:
        run = output_dir.resolve()
        self._dtype: torch.dtype = getattr(torch, config.weights_dtype)
        self._root = run / "sampler_weights"
        if config.weights_dir is not None:
            # Runs may share weights_dir. A resumed run finds its folder again and clears what a crash left there.
            name = f"{run.name}-{hashlib.sha256(bytes(run)).hexdigest()[:12]}"
            self._root = config.weights_dir.expanduser().resolve() / name

    def gather(self, policy: nn.Module, *, keep: bool) -> dict[str, Tensor]:
        """The merged weights on the host. Every rank takes part; those that do not `keep` get nothing."""
        return {name: self._for_server(weight) for name, weight in merged_weights(policy, self._dtype) if keep}

    def write(self, policy: nn.Module, weights: dict[str, Tensor], version: int) -> Path:
        """Save in the layout of the original checkpoint, which is the one that engines read."""
        skeleton = empty_copy(policy, self._dtype, "meta")
        skeleton._weight_conversions = getattr(base_model(policy), "_weight_conversions", None)
        _share_tied(weights, skeleton)
        folder = self._root / f"version-{version}"
        shutil.rmtree(folder, ignore_errors=True)
        with writing_weights(folder, "Free some space, or set sampler.server.weights_dir."):
            _save_quietly(skeleton, weights, folder)
        return folder

    def keep_only(self, folder: Path | None) -> None:
        """Delete every other version, and with None the folder too."""
        for old in self._root.glob("version-*"):
            if old != folder:
                shutil.rmtree(old, ignore_errors=True)
        if self._root.is_dir() and not any(self._root.iterdir()):
            self._root.rmdir()

    def _for_server(self, weight: Tensor) -> Tensor:
        # Vectors cost nothing, and engines keep some of them, such as routing biases, in fp32.
        narrow = weight.is_floating_point() and weight.ndim > 1
        return weight.to("cpu", self._dtype if narrow else weight.dtype)


def _share_tied(weights: dict[str, Tensor], skeleton: nn.Module) -> None:
    first_names: dict[int, str] = {}
    for name, parameter in skeleton.named_parameters(remove_duplicate=False):
        first = first_names.setdefault(id(parameter), name)
        if first == name:
            continue
        if not torch.equal(weights[name], weights[first]):
            raise ReplayError(
                f"The server holds {first} and {name} as one matrix, but training has made them differ. "
                "Leave the head and the embedding out of the LoRA targets, or use sampler.kind=embedded."
            )
        weights[name] = weights[first]


def _save_quietly(skeleton: nn.Module, weights: dict[str, Tensor], folder: Path) -> None:
    """Without a progress bar of its own at every push."""
    from transformers.utils import logging

    was_shown = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        skeleton.save_pretrained(folder, state_dict=weights)  # type: ignore[operator]
    finally:
        if was_shown:
            logging.enable_progress_bar()
