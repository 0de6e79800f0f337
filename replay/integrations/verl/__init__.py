"""Router replay, recipes and mismatch metrics for verl's FSDP engine. Importing this module switches them on:

actor_rollout_ref.model.external_lib=replay.integrations.verl
"""

from importlib.util import find_spec

if find_spec("verl") is None:
    raise ModuleNotFoundError("This plugin runs inside verl. docs/verl.md says how to install both.", name="verl")

from replay.integrations.verl.engine import register_engine
from replay.integrations.verl.losses import register_presets, register_recipe

__all__ = ["register_recipe"]

register_engine()
register_presets()
