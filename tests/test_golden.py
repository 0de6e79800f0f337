"""The outputs of verl, TRL, SkyRL, prime-rl and slime, reproduced through the public API.

Set REPLAY_GOLDEN to run another file of the same schema. No case is exempt. Where a peer's choice is not our default,
the translation below selects it by an option.
"""

import json
import lzma
import os
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import replay
from replay import losses
from replay.metrics import describe


def read_golden():
    path = Path(os.environ.get("REPLAY_GOLDEN") or Path(__file__).parent / "data" / "golden.json.xz")
    return json.loads(lzma.decompress(path.read_bytes()) if path.suffix == ".xz" else path.read_bytes())


GOLDEN = read_golden()
IDS = {"tokens", "group", "head_ids", "support_ids"}

METRIC_NAMES = {
    "rollout_corr/kl": "mismatch/k1",
    "rollout_corr/k3_kl": "mismatch/k3",
    "rollout_corr/chi2_token": "mismatch/chi2_token",
    "rollout_corr/chi2_seq": "mismatch/chi2_sequence",
    "rollout_corr/log_ppl_diff": "mismatch/log_ppl_gap",
    "rollout_corr/log_ppl_abs_diff": "mismatch/log_ppl_gap_abs",
    "rollout_corr/log_ppl_diff_min": "mismatch/log_ppl_gap_min",
    "rollout_corr/log_ppl_diff_max": "mismatch/log_ppl_gap_max",
    "rollout_corr/ppl_ratio": "mismatch/ppl_ratio",
    "rollout_corr/training_ppl": "mismatch/trainer_ppl",
    "rollout_corr/rollout_ppl": "mismatch/sampler_ppl",
    "rollout_corr/training_log_ppl": "mismatch/trainer_log_ppl",
    "rollout_corr/rollout_log_ppl": "mismatch/sampler_log_ppl",
    "rollout_corr/rollout_is_mean": "weight/mean",
    "rollout_corr/rollout_is_eff_sample_size": "weight/ess",
    "rollout_corr/rollout_is_oob_ratio": "weight/lowered_share",
    "rollout_corr/rollout_rs_masked_fraction": "rejected/token_share",
    "rollout_corr/rollout_rs_seq_masked_fraction": "rejected/sequence_share",
    "actor/ppo_kl": "loss/anchor_k1",
    "sampling/sampling_logp_difference/mean": "mismatch/abs_log_ratio_mean",
    "sampling/sampling_logp_difference/max": "mismatch/abs_log_ratio_max",
    "sampling/sampler_mass": "mismatch/head_mass",
    "kl": "loss/reference_kl",
    "is_ratio_mean": "mismatch/ratio_mean",
    "is_ratio_max": "mismatch/ratio_max",
    "score_centering/term_abs_mean": "loss/centering_abs_mean",
    "score_centering/support_tv_mean": "mismatch/support_tv",
}
# verl exponentiates these without its clamp.
UNCLAMPED = {"rollout_corr/k3_kl", "rollout_corr/ppl_ratio", "rollout_corr/training_ppl", "rollout_corr/rollout_ppl"}
# verl takes these over all rows. We leave out the empty ones.
OVER_ROWS = {name for name in METRIC_NAMES if "ppl" in name or "_seq" in name}


def band(text):
    """verl writes "low_high", or a lone upper bound."""
    bounds = [float(bound) for bound in str(text).split("_")]
    return bounds if len(bounds) == 2 else [1 / bounds[0], bounds[0]]


def verl_objective(s):
    mode = s["loss_mode"]
    if mode == "sapo":
        return losses.SAPO(s["tau_pos"], s["tau_neg"])
    low, high, cap = s["clip_ratio_low"], s["clip_ratio_high"], s["clip_ratio_c"]
    if mode == "gspo":
        return losses.GSPO(low, high)
    if mode == "cispo":
        return losses.CISPO(1 - low, 1 + high)
    if mode.startswith("dppo_"):
        return losses.DPPO(mode.removeprefix("dppo_"), low, high, cap)
    return losses.Reinforce() if s.get("loss_type") == "reinforce" else losses.PPO(low, high, cap)


def verl_weight(s):
    if not s.get("rollout_is"):
        return None
    common = {"level": s["rollout_is"], "normalize": s.get("rollout_is_batch_normalize", False)}
    threshold = s["rollout_is_threshold"]
    if "_" in str(threshold):
        return losses.Mask(*band(threshold), **common)
    return losses.Truncate(float(threshold), **common)


def verl_rule(name, threshold):
    scope, estimator = name.rsplit("_", 1)
    if estimator != "k1":
        return {"k2": losses.K2, "k3": losses.K3}[estimator](float(threshold), scope)
    # verl's band is on sampler / trainer.
    low, high = band(threshold)
    level = {"token": "token", "seq_sum": "sequence", "seq_mean": "geometric"}[scope]
    return losses.RatioBand(1 / high, 1 / low, level)


def verl(s, x):
    names = s["rollout_rs"].split(",") if s.get("rollout_rs") else []
    thresholds = str(s.get("rollout_rs_threshold")).split(",")
    return losses.Recipe(
        objective=verl_objective(s),
        weight=verl_weight(s),
        reject=[verl_rule(name, thresholds[i % len(thresholds)]) for i, name in enumerate(names)],
        shrink_denominator=True,
        aggregation=s["loss_agg_mode"],
        max_length=x["mask"].shape[1],
    )


def prime(s, x):
    x["advantages"] = x["advantages"] * s["adv_tau"]
    if "ipo_threshold" in s:
        return losses.preset("prime_ipo", objective={"delta": s["ipo_threshold"]}, ratio_penalty=s["kl_tau"])
    deltas = {"delta_low": s["dppo_mask_low"], "delta_high": s["dppo_mask_high"]}
    return losses.preset("prime_dppo", objective=deltas, ratio_penalty=s["kl_tau"])


def slime(s, x):
    low, high = s["tis_lower_bound"], s["tis_upper_bound"]
    common = {"level": s["tis_level"], "normalize": s["tis_batch_normalize"]}
    weight = losses.Clip(low, high, **common) if s["tis_mode"] == "clip" else losses.Truncate(high, **common)
    rules = []
    if s["use_rs"]:
        rules.append(losses.RatioBand(s["rs_lower_bound"] or low, s["rs_upper_bound"] or high, s["rs_level"]))
    if s["rs_veto_threshold"]:
        rules.append(losses.Veto(s["rs_veto_threshold"]))
    return losses.Recipe(weight=weight, reject=rules)


def trl(s, x):
    low, high = s["vllm_importance_sampling_clip_min"], s["vllm_importance_sampling_clip_max"]
    ppo = losses.PPO(s["epsilon_low"], s["epsilon_high"])
    if s.get("score_centering"):
        return losses.preset("score_centering", weight={"low": low, "high": high})
    if "score_centering" in s:
        return losses.Recipe(objective=ppo, reject=[losses.RatioBand(low, high)])
    level, rule = s["vllm_importance_sampling_mode"].split("_")
    delta = s["off_policy_mask_threshold"]
    return losses.Recipe(
        objective=losses.CISPO(high=s["epsilon_high"]) if s["loss_type"] == "cispo" else ppo,
        weight=losses.Mask(low, high, level=level) if rule == "mask" else losses.Clip(low or 0, high, level=level),
        reject=[] if delta is None else [losses.OffPolicySequence(delta)],
        aggregation="seq-mean-token-mean" if s["loss_type"] == "grpo" else "token-mean",
        kl=losses.ReferenceKL(s["beta"], "unbiased" if s["use_bias_correction_kl"] else "k3"),
    )


def skyrl(s, x):
    if "tis_ratio_type" in s:
        veto = losses.Veto(s["outlier_token_is_threshold_low"], s["outlier_token_is_threshold_high"])
        drift = losses.RatioBand(s["geo_mask_low"], s["geo_mask_high"], s["sequence_mask_metric"])
        weight = losses.Truncate(s["token_tis_ratio_clip_high"], level=s["tis_ratio_type"])
        return losses.Recipe(weight=weight, reject=[veto, drift])
    objective, weight = losses.Reinforce(), None
    if "eps_clip_low" in s:
        weight = losses.Mask(1 - s["eps_clip_low"], 1 + s["eps_clip_high"])
    elif "cispo_eps_clip_low" in s:
        objective = losses.CISPO(1 - s["cispo_eps_clip_low"], 1 + s["cispo_eps_clip_high"])
    elif "dppo_type" in s:
        objective = losses.DPPO(s["dppo_type"].removeprefix("binary_"), s["delta_low"], s["delta_high"])
    return losses.Recipe(objective=objective, weight=weight, centering=True, aggregation=s["reduction"])


def support(ids, logprobs=None, replayed=True):
    present = ids >= 0
    counts = present.sum(-1).flatten()
    return replay.Support(ids[present], counts, None if logprobs is None else logprobs[present], replayed=replayed)


def run_loss(case, x):
    s = case["settings"]
    recipe = {"verl": verl, "prime": prime, "slime": slime, "trl": trl, "skyrl": skyrl}[case["id"].split("_")[0]](s, x)
    ours, extra = {}, {"ref_logprobs": x.get("ref_logprobs")}
    if s.get("anchor", "old") == "old":
        extra["old_logprobs"] = x["old_logprobs"]
    if s.get("loss_type") == "grpo":
        # TRL counts empty sequences too.
        extra["totals"] = replace(replay.totals([x["mask"]]), sequences=torch.tensor(len(x["mask"])))
    leaf = "logits" if "logits" in x else "logprobs"
    logprobs = x[leaf].requires_grad_()
    if leaf == "logits":
        kind = "support" if "support_ids" in x else "head"
        members = support(x[f"{kind}_ids"], x[f"{kind}_logprobs"], replayed=kind == "support")
        scored = replay.token_logprobs(x["logits"], x["tokens"], support=members)
        logprobs, extra["members"] = scored.logprobs, scored.members
        ours |= {"logprobs": scored.logprobs, "entropy_support": scored.entropy}

    def loss(recipe, advantages):
        return replay.policy_loss(logprobs, x["sampler_logprobs"], advantages, x["mask"], recipe=recipe, **extra)

    out = loss(recipe, x["advantages"])
    out.loss.backward()
    if recipe.centering:
        # A zero advantage hides the term, and only DPPO's depends on the advantage at all, through its sign.
        sign = torch.where(x["advantages"] < 0, -1.0, 1.0)
        term = loss(recipe, sign).per_token - loss(replace(recipe, centering=False), sign).per_token
        ours["centering_term"] = term * sign[:, None]
    ours |= {"loss": out.loss, f"grad_{leaf}": x[leaf].grad, "weights": out.weights, "keep_mask": out.keep}
    return ours | {"metrics": out.metrics.reduce()}


def run_reference_kl(case, x):
    ours = {}
    for estimator in case["settings"]["kl_penalty"]:
        kl = losses.ReferenceKL(1.0, estimator, cap=10.0 if estimator.startswith("k3") else None)
        recipe = losses.Recipe(kl=kl, aggregation=case["settings"]["loss_agg_mode"])
        logprobs = x["logprobs"].clone().requires_grad_()
        out = replay.policy_loss(
            logprobs, logprobs.detach(), 0 * x["advantages"], x["mask"], recipe=recipe, ref_logprobs=x["ref_logprobs"]
        )
        out.loss.backward()
        ours[estimator] = {"per_token": out.per_token, "loss": out.loss, "grad_logprobs": logprobs.grad}
    return ours


def run_advantages(case, x):
    return {
        method: replay.group_advantages(x["rewards"], x["group"], method=method, singletons="reward")
        for method in case["outputs"]
    }


def run_head(case, x):
    inputs = x["hidden"].requires_grad_(), x["weight"].requires_grad_(), x["tokens"]
    temperature = case["settings"]["temperature"]
    logprobs = replay.linear_logprobs(*inputs, support=support(x["support_ids"]), temperature=temperature).logprobs
    loss = (x["upstream"] * logprobs).sum()
    loss.backward()
    return {
        "logprobs": logprobs,
        "entropy_full_vocab": replay.linear_logprobs(*inputs, temperature=temperature).entropy,
        "loss": loss,
        "grad_hidden": x["hidden"].grad,
        "grad_weight": x["weight"].grad,
    }


def assert_matches(ours, theirs, case, x):
    mask = x.get("mask")
    for name, expected in theirs.items():
        if name == "metrics":
            assert_metrics_match(ours[name], expected, mask)
        elif name == "per_sequence_metrics":
            lengths = mask.sum(1)
            # DPPO has no side to drop a zero advantage on. IPO drops whatever the advantage.
            judged = lengths if "ipo_threshold" in case["settings"] else lengths * (x["advantages"] != 0)
            shares = torch.tensor(expected["is_masked"], dtype=torch.float64)
            dropped = shares @ (judged if len(shares) == len(mask) else judged[lengths > 0]) / lengths.sum()
            assert ours["metrics"]["loss/clip_share"] == pytest.approx(dropped.item(), rel=1e-5)
        elif isinstance(expected, dict):
            assert_matches(ours[name], expected, case, x)
        else:
            actual, expected = ours[name].detach().double(), torch.tensor(expected, dtype=torch.float64)
            if name in ("per_token", "centering_term", "logprobs", "entropy_support") and mask is not None:
                # Peers leave junk in the masked slots of these.
                actual, expected = actual[mask > 0], expected[mask > 0]
            torch.testing.assert_close(
                actual, expected, rtol=case["rtol"], atol=case["atol"], msg=lambda text, name=name: f"{name}: {text}"
            )


def assert_metrics_match(ours, theirs, mask):
    names = theirs.keys() & METRIC_NAMES.keys()
    for name in names - UNCLAMPED if ours["mismatch/clamped_tokens"] else names:
        key = METRIC_NAMES[name]
        value = with_empty_rows(key, ours[key], mask) if name in OVER_ROWS else ours[key]
        assert value == pytest.approx(theirs[name], rel=1e-5, abs=1e-6), name


def with_empty_rows(key, value, mask):
    """In verl, an empty row has a log ratio of 0 and a perplexity of 1: our neutral values."""
    entry = describe(key)
    rows = torch.where(mask.any(1), torch.tensor(value, dtype=torch.float64), entry.neutral)
    return {"mean": rows.mean, "min": rows.min, "max": rows.max}[entry.reduction]().item()


@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["id"])
def test_matches_the_peer(case):
    x = {
        name: torch.tensor(value, dtype=torch.int64 if name in IDS else torch.float64)
        for name, value in GOLDEN["inputs"][case["inputs"]].items()
    }
    if "kl_penalty" in case["settings"]:
        run = run_reference_kl
    elif "grpo" in case["outputs"]:
        run = run_advantages
    else:
        run = run_head if "hidden" in x else run_loss
    assert_matches(run(case, x), case["outputs"], case, x)
