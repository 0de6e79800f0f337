"""Each engine's sampling rules for one position, written as loops over Python numbers."""

import math
from collections import Counter

import torch


def adjusted(logits, prompt, output, sampling, engine):
    values, counts, bias = list(logits), Counter(output), dict(sampling.logit_bias)
    for token, value in enumerate(values):
        penalty = sampling.frequency_penalty * counts[token] + sampling.presence_penalty * (token in counts)
        repeated = token in counts or (engine != "sglang" and token in prompt)
        value = value - penalty if engine == "sglang" else value + bias.get(token, 0)
        if repeated:
            value = value / sampling.repetition_penalty if value > 0 else value * sampling.repetition_penalty
        values[token] = value + bias.get(token, 0) if engine == "sglang" else value - penalty
    return torch.stack(values)


def survivors(tempered, sampling, engine):
    """The ids that truncation leaves, for logits with no ties."""
    ranked = sorted(((math.exp(value), token) for token, value in enumerate(tempered.tolist())), reverse=True)
    left = [(mass, token) for mass, token in ranked if mass >= sampling.min_p * ranked[0][0]][: sampling.top_k]
    total = sum(mass for mass, _ in (ranked if engine == "sglang" else left))
    kept, before = [], 0.0
    for mass, token in left:
        if sampling.top_p == 1 or before / total < sampling.top_p:
            kept.append(token)
        before += mass
    return kept
