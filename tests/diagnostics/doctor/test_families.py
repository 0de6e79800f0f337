"""The yardstick for rounding has to suit every architecture, or some would never be called healthy."""

import pytest
import torch

from replay import Sampling
from replay.diagnostics import doctor
from tests.diagnostics.doctor.planting import rollouts
from tests.families.catalog import REFUSED
from tests.models import MOE_CONFIGS, restore_fp32_modules, skip_if_it_fails_in_bf16, tiny_model

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::replay.errors.ReplayWarning")]


@pytest.mark.parametrize("family", sorted(MOE_CONFIGS.keys() - REFUSED))
def test_a_bf16_sampler_with_the_same_weights_gets_no_finding(family):
    skip_if_it_fails_in_bf16(family)
    sampler = tiny_model(family, dtype=torch.bfloat16)
    restore_fp32_modules(sampler)
    experiences = rollouts(sampler, Sampling(0.8, top_k=8), masks=True, size=(8, 8, 8))
    assert doctor(tiny_model(family), experiences).findings == ()
