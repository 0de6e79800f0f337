"""Importance weights, rejection and mismatch metrics, beside verl's. Run with `python -m benchmarks.corrections`."""

import torch
from torch import Tensor

from benchmarks.peers import PeerMissing, load_peer
from benchmarks.timing import Row, side_by_side, table
from replay import losses

SEQUENCES, TOKENS = 64, 4096
WORK = f"Weights, rejection and metrics, {SEQUENCES} x {TOKENS:,}"
BASELINE = "verl's `compute_rollout_correction_and_rejection_mask`"
TARGET = 3


def workload(device: torch.device | str) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Ragged completions, with gaps large enough that the weight's cap and the rule both act."""
    generator = torch.Generator().manual_seed(0)
    sampler = -torch.empty(SEQUENCES, TOKENS).exponential_(generator=generator)
    noise = torch.randn(SEQUENCES, TOKENS, generator=generator) * torch.linspace(0.01, 0.2, SEQUENCES)[:, None]
    mask = torch.arange(TOKENS) < torch.randint(TOKENS // 2, TOKENS + 1, (SEQUENCES, 1), generator=generator)
    advantages = torch.randn(SEQUENCES, generator=generator)
    return (sampler * noise.exp()).to(device), sampler.to(device), advantages.to(device), mask.long().to(device)


def run(device: torch.device | str) -> list[Row]:
    try:
        verl = load_peer("verl.trainer.ppo.rollout_corr_helper")
    except PeerMissing as reason:
        return [Row.skipped(WORK, BASELINE, f"{TARGET}x", str(reason))]
    old, sampler, advantages, mask = workload(device)
    recipe = losses.preset("tis", reject=[losses.K3(0.01, "seq_mean")])
    settings = {"rollout_is": "token", "rollout_is_threshold": 2.0, "rollout_rs": "seq_mean_k3"}

    def ours() -> tuple[Tensor, Tensor, float]:
        """Ends with plain numbers on the host, as verl does."""
        correction = losses.correct(old, sampler, advantages, mask, recipe=recipe)
        return correction.weights, correction.keep, correction.metrics.reduce()["mismatch/k3"]

    def theirs() -> tuple[Tensor, Tensor, float]:
        weights, keep, metrics = verl.compute_rollout_correction_and_rejection_mask(
            old, sampler, mask, rollout_rs_threshold=0.01, **settings
        )
        return weights.batch["rollout_is_weights"], keep.bool(), metrics["rollout_corr/k3_kl"]

    torch.testing.assert_close(ours(), theirs(), rtol=1e-4, atol=1e-6)
    seconds = side_by_side({"ours": ours, "theirs": theirs}, device, rounds=50, warmups=5)
    return [Row.speedup(WORK, BASELINE, seconds["ours"], seconds["theirs"], TARGET)]


if __name__ == "__main__":
    print(table(run("cuda" if torch.cuda.is_available() else "cpu")))
