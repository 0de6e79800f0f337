"""One forward pass of a stock model over a batch, replaying what the batch recorded."""

from replay.scoring.drift import route_drift
from replay.scoring.scores import HeadInputs, Scores, head_inputs, score
from replay.scoring.validation import check

__all__ = ["HeadInputs", "Scores", "check", "head_inputs", "route_drift", "score"]
