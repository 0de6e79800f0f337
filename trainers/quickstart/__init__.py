"""The quick start: a small MoE and a task for it, both made on the spot."""

from trainers.quickstart.build import prepare

__all__ = ["prepare"]
