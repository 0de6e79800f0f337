import math
from dataclasses import replace

import pytest
import torch

from replay.diagnostics.diagnosis import Diagnosis, Finding, ScoredSample
from replay.diagnostics.gradient.effects import Effect, Gradient
from replay.diagnostics.probe import LayerRoutes, Probe, ServerDiagnosis
from replay.diagnostics.remedies import Estimate, Remedy
from replay.diagnostics.report import write_doctor_report
from replay.diagnostics.report.layout import View
from replay.diagnostics.served import Setting
from tests.diagnostics.report.steps import MARKUP, Page

NAN = math.nan
SAMPLE = ScoredSample(
    origin=MARKUP,
    token_ids=(1, 2, 3, 4),
    texts=("Q:", MARKUP, " tool", " no"),
    prompt_length=1,
    sampler_logprobs=torch.tensor([-1.0, NAN, -0.5]),
    trainer_logprobs=torch.tensor([-1.5, NAN, -0.5]),
    route_disagreement=torch.tensor([[NAN, 1.0], [NAN, 0.0], [NAN, NAN]]),
)
DIAGNOSIS = Diagnosis(
    findings=(Finding("temperature", f"Fits 0.7 in {MARKUP}", "Pass --temperature 0.7."),),
    undecided=("Penalties are open.",),
    notes=("One of five was read.",),
    logprob_kind="raw",
    remedies=(
        Remedy("nothing", Estimate(0.5, 0.25, 1.0), Estimate(0.1, None, None), Estimate(1, 1, 1)),
        Remedy("both", Estimate(0.25, 0.25, 0.25), Estimate(0.05, None, None), Estimate(1, 1, 1)),
        Remedy("fp32", Estimate(NAN, NAN, NAN), Estimate(math.inf, None, None), Estimate(1, 1, 1)),
    ),
    router_disagreement={1: 0.5},
    single_member_share=0.25,
    worst_tokens=(),
    samples=(SAMPLE,),
    total_sequences=5,
)


def test_the_page_shows_the_findings_the_remedies_and_the_tokens(tmp_path):
    page = Page(write_doctor_report(DIAGNOSIS, tmp_path / "doctor.html"))
    for words in ("1 cause of mismatch", "Pass --temperature 0.7.", "Penalties are open.", "One of five was read."):
        assert words in page.text
    assert "2 tokens in 1 of 5 sequences" in page.text
    assert all(view.value in page.text for view in View)
    assert "img" not in {tag for tag, _ in page.tags} and "\x1b" not in page.text

    (bars,) = page.figures["Bias (k1)"][0]["data"]
    assert (bars["y"], bars["x"]) == (["nothing", "both"], [0.5, 0.25])
    assert (bars["error_x"]["arrayminus"], bars["error_x"]["array"]) == ([0.25, 0], [0.5, 0])
    assert page.traces("k1 by position")["rollouts"]["y"] == [pytest.approx(0.25)]
    (heat,) = page.figures[View.ROUTER_MAP.value][0]["data"]
    assert (heat["y"], heat["z"]) == ([1], [[1, 0, None]])


@pytest.mark.parametrize(("undecided", "headline"), [((), "Healthy"), (("Open.",), "Too few tokens to tell")])
def test_a_dense_model_with_no_finding(tmp_path, undecided, headline):
    samples = (replace(SAMPLE, route_disagreement=None),)
    diagnosis = replace(DIAGNOSIS, findings=(), undecided=undecided, router_disagreement={}, samples=samples)
    page = Page(write_doctor_report(diagnosis, tmp_path / "doctor.html"))
    assert headline in page.text
    assert "Router disagreement" not in page.text


def test_the_page_shows_the_gradient_and_the_settings_to_use(tmp_path):
    effects = (
        Effect("nothing", Estimate(0.5, 0.25, 1), Estimate(2, 1, 3), None, None, Estimate(30, 20, 40)),
        Effect("both", Estimate(0.125, None, None)),
    )
    advice = {"settings": {"replay.routes": True}, "advice": ("Replay them.",), "notes": ("One layer alone.",)}
    sizes = {"parameters": 9, "kept_parameters": 9, "parts": 8, "sequences": 8, "tokens": 70}
    gradient = Gradient(effects=effects, reference="both", recipe=MARKUP, **advice, **sizes)
    page = Page(write_doctor_report(replace(DIAGNOSIS, gradient=gradient), tmp_path / "doctor.html"))
    assert all(words in page.text for words in ("Replay them.", "replay.routes=true", "One layer alone.", "30.0 [20.0"))
    assert page.figures["Drift"][0]["data"][0]["x"] == [0.5, 0.125]
    assert page.figures["Turn on this batch"][0]["data"][0]["y"] == ["nothing"]
    assert "img" not in {tag for tag, _ in page.tags}
    unmeasured = replace(DIAGNOSIS, gradient=replace(gradient, effects=()))
    assert "One layer alone." in Page(write_doctor_report(unmeasured, tmp_path / "doctor.html")).text


def test_the_page_shows_a_servers_settings_and_layers(tmp_path):
    settings = Setting("quantisation", "<img>", None, differs=True), Setting("dtype", None, "bf16", is_reported=False)
    layers = LayerRoutes(1, 0.01, 0.02, 0.7, 0), LayerRoutes(2, 0.4, 0.03, 0.7, 99)
    probe = Probe("vLLM", "http://127.0.0.1:1", MARKUP, settings, layers, first_layer=2)
    page = Page(write_doctor_report(ServerDiagnosis(**vars(DIAGNOSIS), server=probe), tmp_path / "doctor.html"))
    assert all(words in page.text for words in ("at layer 2.", "quantisation<img>nonediffers", "dtypenot reportedbf16"))
    missed, rounding = page.traces("Missed experts").values()
    assert (missed["x"], missed["y"], rounding["y"]) == ([1, 2], [0.01, 0.4], [0.02, 0.03])
    assert len(set(missed["marker"]["color"])) == 2 and "img" not in {tag for tag, _ in page.tags}
