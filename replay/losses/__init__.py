"""Policy losses on plain tensors: objective, importance weight, rejection and aggregation, chosen by a `Recipe`."""

from replay.losses.advantages import group_advantages
from replay.losses.aggregation import Totals
from replay.losses.correction import Correction, correct, totals
from replay.losses.inputs import Mismatch, Tokens
from replay.losses.objectives import CISPO, DPPO, GSPO, IPO, PPO, SAPO, ReferenceKL, Reinforce
from replay.losses.policy import LossOutput, policy_loss
from replay.losses.ranking import M2PO, RouteDrift
from replay.losses.recipe import PRESETS, Recipe, preset
from replay.losses.rejection import K2, K3, OffPolicySequence, RatioBand, Stale, Veto
from replay.losses.weights import CIS, TOPR, VESPO, Clip, Mask, Ratio, Truncate

__all__ = [
    "CIS",
    "CISPO",
    "DPPO",
    "GSPO",
    "IPO",
    "K2",
    "K3",
    "M2PO",
    "PPO",
    "PRESETS",
    "SAPO",
    "TOPR",
    "VESPO",
    "Clip",
    "Correction",
    "LossOutput",
    "Mask",
    "Mismatch",
    "OffPolicySequence",
    "Ratio",
    "RatioBand",
    "Recipe",
    "ReferenceKL",
    "Reinforce",
    "RouteDrift",
    "Stale",
    "Tokens",
    "Totals",
    "Truncate",
    "Veto",
    "correct",
    "group_advantages",
    "policy_loss",
    "preset",
    "totals",
]
