"""Recipes from plain data, and the errors for settings or shapes that cannot work."""

import math
import pickle
from dataclasses import replace

import pytest
import torch
import yaml

import replay
from replay import ReplayError, losses
from replay.losses import PRESETS, Recipe, preset
from tests.losses.steps import Step


def test_a_recipe_from_yaml():
    settings = yaml.safe_load("""
        objective: {clip_high: 0.3}
        weight: {name: mask, high: 4, level: geometric}
        reject: [veto, {name: k3, high: 1e-2, scope: seq_mean}]
        kl: {coef: 1e-3}
        aggregation: token-sum
    """)
    recipe = preset("dapo", **settings)
    assert recipe == Recipe(
        objective=losses.PPO(0.2, 0.3, dual_clip=10),
        weight=losses.Mask(0.5, 4, level="geometric"),
        reject=[losses.Veto(), losses.K3(0.01, "seq_mean")],
        kl=losses.ReferenceKL(0.001),
        aggregation="token-sum",
    )
    assert hash(pickle.loads(pickle.dumps(recipe))) == hash(recipe)
    assert preset("tis", weight=None) == preset() == PRESETS["ppo"]
    assert preset("dapo", objective="cispo") == PRESETS["cispo"]


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("dappo", {}, "Did you mean 'dapo'"),
        ("ppo", {"agregation": "token-sum"}, "Did you mean 'aggregation'"),
        ("ppo", {"aggregation": "token_mean"}, "Did you mean 'token-mean'"),
        ("ppo", {"objective": {"clip_hi": 0.3}}, "Did you mean 'clip_high'"),
        ("ppo", {"objective": {"clip_high": "wide"}}, "clip_high must be a number"),
        ("ppo", {"objective": {"clip_low": math.nan}}, "clip_low must be a number"),
        ("ppo", {"objective": {"dual_clip": 0.5}}, "dual_clip must be a number, above 1"),
        ("ppo", {"objective": losses.PPO}, "objective takes a part such as PPO()"),
        ("ppo", {"objective": losses.Truncate()}, "Truncate belongs in weight, not in objective"),
        ("ppo", {"weight": losses.Veto()}, "Veto belongs in reject, not in weight"),
        ("ppo", {"reject": [losses.Mask()]}, "Mask belongs in weight, not in reject"),
        ("ppo", {"weight": {"high": 2}}, "needs a name"),
        ("ppo", {"weight": {"name": "clip", "low": 3}}, "low=3 is above high=2"),
        ("ppo", {"weight": {"name": "cis", "level": "sequence"}}, "no level='sequence'"),
        ("ppo", {"reject": ["k3"]}, "no default for high"),
        ("ppo", {"reject": 3}, "reject must be a list"),
        ("ppo", {"reject": ["veto", "veto"]}, "share their metrics"),
        ("ppo", {"kl": 0.01}, "kl must be"),
        ("ppo", {"kl": {"estimator": "k1", "cap": 10}}, "cap bounds k3"),
        ("ppo", {"centering": "yes"}, "true or false"),
        ("tis", {"centering": True}, "twice"),
        ("dppo_topk_tv", {"weight": "mask"}, "twice"),
        ("gspo", {"centering": True}, "centering=True cannot use objective=GSPO"),
        ("score_centering", {"weight": {"level": "sequence"}}, "level='token'"),
        ("score_centering", {"reject": ["ratio_band"]}, "contradicts the rejection rule ratio_band_token"),
    ],
)
def test_bad_settings_say_which(name, settings, message):
    with pytest.raises(ReplayError, match=message):
        preset(name, **settings)


ONES = torch.ones(2, 3)
OTHER_PREPASS = replay.totals([losses.correct(ONES, ONES, ONES, ONES)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"logprobs": torch.ones(2, 3, 5)}, r"logprobs must be \[B, C\]"),
        ({"sampler_logprobs": torch.ones(2, 1)}, r"sampler_logprobs has shape \[2, 1\] but must be \[2, 3\]"),
        ({"sampler_logprobs": None}, "sampler_logprobs must be a tensor"),
        ({"advantages": torch.ones(3)}, r"advantages has shape \[3\].*or \[2\]"),
        ({"mask": torch.ones(2, 4)}, "mask has shape"),
        ({"mask": ONES.to("meta")}, "mask is on meta"),
        ({"old_logprobs": torch.ones(3, 2)}, "old_logprobs has shape"),
        ({"ref_logprobs": torch.ones(2)}, "ref_logprobs has shape"),
        ({"members": ONES}, "members must be"),
        ({"totals": 6}, "totals must be what replay.totals"),
        ({"recipe": "tis"}, "count the mismatch twice"),
        ({"recipe": "score_centering"}, "pass members="),
        ({"recipe": "dppo_topk_kl", "old_logprobs": ONES}, "Leave out old_logprobs"),
        ({"recipe": preset(kl={"coef": 0.1})}, "needs ref_logprobs"),
        ({"recipe": preset(entropy_bonus=0.1), "entropy": ONES}, "entropy_grad=True"),
        ({"recipe": preset(reject=[losses.Stale(1)])}, "Pass staleness="),
        ({"recipe": preset(objective=lambda t: t.ratio.sum())}, "result of the objective has shape"),
        ({"recipe": preset("rloo", weight={"normalize": True}), "totals": replay.totals(ONES)}, "normalize=True"),
        ({"recipe": preset(reject="veto", shrink_denominator=True), "totals": replay.totals(ONES)}, "shrink_denom"),
        ({"recipe": preset("rloo", weight={"normalize": True}), "totals": OTHER_PREPASS}, "recipe=recipe"),
    ],
)
def test_bad_arguments_say_which(arguments, message):
    good = {"logprobs": ONES.clone().requires_grad_(), "sampler_logprobs": ONES, "advantages": ONES, "mask": ONES}
    with pytest.raises(ReplayError, match=message):
        replay.policy_loss(**good | arguments)


def test_members_of_another_shape_are_refused():
    batch = Step().micro_batch()
    batch.members = replace(batch.members, shape=(1, 1000))
    with pytest.raises(ReplayError, match=r"scores of shape \[1, 1000\]"):
        batch.loss(PRESETS["score_centering"])


def test_members_without_sampler_logprobs_cannot_be_centered():
    batch = Step().micro_batch()
    batch.members = replace(batch.members, has_sampler_logprobs=False)
    with pytest.raises(ReplayError, match="sampler's logprob of every member"):
        batch.loss(PRESETS["score_centering"])


def test_bad_totals_and_rewards():
    with pytest.raises(ReplayError, match=r"got shape \[3\]"):
        replay.totals([torch.ones(3)])
    with pytest.raises(ReplayError, match="Sample 1 has reward nan"):
        replay.group_advantages([1, math.nan], [0, 0])
    with pytest.raises(ReplayError, match="must both be"):
        replay.group_advantages([1, 2], [0])
    with pytest.raises(ReplayError, match="a string as its group"):
        replay.group_advantages([1, 2], [None, None])
