import math
from dataclasses import replace

import pytest
import torch

from replay.diagnostics.diagnosis import Diagnosis, Finding, ScoredSample
from replay.diagnostics.remedies import Estimate, Remedy
from replay.diagnostics.report import write_doctor_report
from replay.diagnostics.report.layout import View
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
