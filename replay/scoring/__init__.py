"""One forward pass of a stock model over a batch, replaying what the batch recorded."""

from replay.scoring.forward import HeadInputs, head_inputs
from replay.scoring.scores import Scores, score
from replay.scoring.validation import check

__all__ = ["HeadInputs", "Scores", "check", "head_inputs", "score"]
