"""The shipped Granite rollouts, read with the standard library: a bare GPU image lacks what `replay.load` needs."""

import base64
import io
import json
import lzma
from pathlib import Path

import numpy as np

from replay.rollouts import Experience, Sampling, Support

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ROLLOUTS = Path(__file__).parents[1] / "data" / "granite_rollouts.jsonl.xz"


def experiences(layers: int | None = None) -> list[Experience]:
    """All 64, with the routes of the first `layers` layers."""
    with lzma.open(ROLLOUTS) as lines:
        records = [json.loads(line) for line in lines]
    return [
        Experience(
            tokens=record["request"]["token_ids"] + choice["token_ids"],
            prompt_length=len(record["request"]["token_ids"]),
            logprobs=[entry["logprob"] for entry in choice["logprobs"]["content"]],
            routed_experts=np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))[:, :layers],
            support=Support.from_rows(choice["sampling_mask"]),
            sampling=Sampling(1.0, top_k=50, top_p=0.95),
            logprob_kind="processed",
            group=group,
            info={"answer": record["answer"]},
        )
        for group, record in enumerate(records)
        for choice in record["response"]["choices"]
    ]
