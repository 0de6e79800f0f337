"""The doctor's gradients from samples, against the exact ones of a model whose sequences can all be listed."""

import copy
import json
import math
from dataclasses import replace

import pytest
import torch
from peft import LoraConfig, get_peft_model

import replay
from benchmarks.enumeration import LENGTH, enumeration
from replay import ReplayError, losses
from replay.diagnostics.gradient import subset
from replay.diagnostics.remedies import REPLAYS
from tests.diagnostics.doctor.planting import causes, changed, rollouts
from tests.models import tiny_model

UNCORRECTED = losses.Recipe(objective=losses.Reinforce())
# A leave-one-out baseline has the expected gradient of the true mean's.
RECIPE = losses.preset("ppo", advantages="rloo")


@pytest.fixture(scope="module")
def world():
    return enumeration(noise=0.1, top_p=0.8)


def studied(model, samples, **options):
    options = {"recipe": RECIPE, "parameters": ".", "max_tokens": 10**6} | options
    return replay.doctor(model, samples, gradient=True, **options)


def by_name(diagnosis):
    return {each.name: each for each in diagnosis.gradient.effects}


def exact(world, name, advantages):
    recipes = {"weights": "reinforce", "centering": "score_centering", "recipe": RECIPE}
    routes, support = REPLAYS.get(name, (True, True))
    return world.expected_gradient(recipes.get(name, UNCORRECTED), advantages, routes=routes, support=support) / LENGTH


def truths(world):
    """By way and field, what each estimate aims at."""
    centred = world.rewards - world.rewards @ world.probabilities
    replayed = exact(world, "both", centred)
    for name in (*REPLAYS, "weights", "centering", "recipe"):
        real = exact(world, name, centred)
        yield name, "drift", float(exact(world, name, torch.ones_like(centred)).norm())
        yield name, "gradient", float(real.norm())
        yield name, "turn", math.degrees(torch.cosine_similarity(real, replayed, dim=0).clamp(max=1).acos())


def test_sizes_and_angles_are_those_of_the_enumeration(world):
    diagnosis = studied(world.trainer, world.draw(groups=96))
    effects = by_name(diagnosis)
    for name, field, truth in truths(world):
        estimate = getattr(effects[name], field)
        # Of 21 intervals at 95% one may well miss, so each gets half its width again.
        slack = (estimate.high - estimate.low) / 4 + 1e-4
        assert estimate.low - slack <= truth <= estimate.high + slack, (name, field)
    assert causes(diagnosis) == ["weights_differ"]  # Of so many short samples, some fit a wrong setting by luck.
    assert effects["both"].drift.low > 0.2 and effects["weights"].drift.high < 1e-5
    assert effects["nothing"].turn.low > 5

    result = json.loads(json.dumps(diagnosis.to_dict(), allow_nan=False))["gradient"]
    assert result["effects"][0]["drift"]["value"] == effects["nothing"].drift.value
    assert result["settings"].items() >= {"replay.routes": True, "replay.support": True}.items()
    assert result["advice"][-1].endswith("try loss.preset=reinforce.")  # PPO's clip turns it by 51 degrees.
    assert str(diagnosis).splitlines()[-1].startswith("  replay.routes=true replay.support=true")


@pytest.mark.slow
def test_the_intervals_cover_the_truth_about_as_often_as_they_say(world):
    aims, covered = [each for each in truths(world) if each[2] > 1e-3], []
    for seed in range(12):
        effects = by_name(studied(world.trainer, world.draw(groups=64, seed=seed)))
        estimates = [(getattr(effects[name], field), truth) for name, field, truth in aims]
        covered += [estimate.low <= truth <= estimate.high for estimate, truth in estimates if estimate]
    assert len(covered) > 150 and sum(covered) / len(covered) > 0.85


def test_an_exact_sampler_has_no_drift_however_few_the_samples():
    world = enumeration()
    diagnosis = studied(world.trainer, world.draw(groups=8), recipe="dapo")
    assert max(each.drift.high for name, each in by_name(diagnosis).items() if name != "centering") < 1e-5
    assert diagnosis.gradient.settings == {"replay.routes": True, "replay.support": True, "loss.preset": "dapo"}


def test_entries_drawn_at_random_stand_for_all(world, monkeypatch):
    samples = world.draw(groups=8)
    whole = studied(world.trainer, samples)
    monkeypatch.setattr(subset, "_MATRIX_ENTRIES", 4000)
    thinned = studied(world.trainer, samples)
    assert thinned.gradient.kept_parameters < whole.gradient.kept_parameters / 2
    assert by_name(thinned)["nothing"].drift.value == pytest.approx(by_name(whole)["nothing"].drift.value, rel=0.15)


def test_a_model_in_training_is_left_as_it_was_and_only_its_adapters_are_measured():
    model = get_peft_model(tiny_model(), LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False))
    samples = [
        replace(each, reward=n % 2, group=n // 2) for n, each in enumerate(rollouts(model.eval(), size=(4, 4, 4)))
    ]
    trained = [each for each in model.train().parameters() if each.requires_grad]
    trained[0].grad = torch.ones_like(trained[0])
    state = copy.deepcopy(model.state_dict())
    gradient = replay.doctor(model, samples, gradient=True).gradient
    assert gradient.parameters == sum(each.numel() for each in trained)
    assert model.training and [each for each in model.parameters() if each.requires_grad] == trained
    assert trained[0].grad.eq(1).all() and all(each.grad is None for each in trained[1:])
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert gradient.effects[0].drift.low is None and "give rollouts of more prompts" in gradient.notes[-1]


def test_without_rewards_there_is_only_the_drift(world):
    diagnosis = studied(world.trainer, changed(world.draw(groups=8), reward=None))
    assert by_name(diagnosis)["nothing"].drift.value > 0 and by_name(diagnosis)["nothing"].gradient is None
    assert "no real gradient" in diagnosis.gradient.notes[0]


def test_no_settings_are_advised_on_faulty_data():
    model = tiny_model()
    hot = changed(rollouts(model, replay.Sampling(0.7), size=(4, 8, 12)), sampling=replay.Sampling())
    gradient = replay.doctor(model, hot, gradient=True).gradient
    assert gradient.settings == {} and gradient.advice[0].startswith("Fix the findings")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "A gradient needs a model"),
        ({"gradient": False, "recipe": "dapo"}, "Pass gradient=True too"),
        ({"parameters": "("}, "not a regular expression"),
        ({"parameters": "mlp.router"}, "matches no name. They look like model.layers"),
        ({"recipe": "m2po"}, "M2PO ranks a whole step"),
        ({"recipe": "score_centering"}, "every member"),
    ],
)
def test_mistakes_are_named_before_any_pass(options, message):
    model, passes = tiny_model(), []
    given = {"model": model, "rollouts": rollouts(model, size=(2, 4, 2)), "gradient": True} | options
    with pytest.raises(ReplayError, match=message):
        replay.doctor(**given, progress=passes.append)
    assert not passes
