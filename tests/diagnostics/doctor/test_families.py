"""The yardstick for rounding has to suit every architecture, or some would never be called healthy."""

import pytest
import torch

from replay import Sampling
from replay.diagnostics import doctor
from tests.diagnostics.doctor.planting import rollouts
from tests.models import MOE_CONFIGS, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::replay.errors.ReplayWarning")]


@pytest.mark.parametrize("family", sorted(MOE_CONFIGS))
def test_a_bf16_sampler_with_the_same_weights_gets_no_finding(family):
    experiences = rollouts(tiny_model(family, dtype=torch.bfloat16), Sampling(0.8, top_k=8), masks=True, size=(8, 8, 8))
    assert doctor(tiny_model(family), experiences).findings == ()
