"""TRL's `GRPOTrainer` with replayed routes and supports, and this toolkit's loss. Needs the `trl` extra."""

from importlib.util import find_spec

if find_spec("trl") is None:
    raise ModuleNotFoundError("The TRL adapter needs TRL: pip install 'replay-rl[trl]'", name="trl")

from replay.integrations.trl.trainer import ReplayGRPOTrainer

__all__ = ["ReplayGRPOTrainer"]
