import json
import math
from pathlib import Path

import pytest
import torch

from replay import Metrics, ReplayError
from replay.metrics import REGISTRY, Histogram, describe
from replay.metrics.__main__ import page
from replay.metrics.catalog import ENTRIES


def test_each_reduction_merges_exactly():
    def of(values):
        x = torch.tensor(values)
        return (
            Metrics.mean("mean", x.sum(), len(x))
            + Metrics.sum("sum", x.sum().item())
            + Metrics.max("max", x.max())
            + Metrics.min("min", x.min().bfloat16())
            + Metrics.ess("ess", x.sum(), x.square().sum(), len(x))
            + Metrics.means("layer_*", x, torch.ones(len(x), dtype=torch.int64))
        )

    merged = sum([of([1.0]), of([2.0, 3.0, 10.0])])
    expected = {"mean": 4, "sum": 16, "max": 10, "min": 1, "ess": 16 / 28.5}
    assert merged.reduce() == dict(merged) == expected | {"layer_00": 1.5, "layer_01": 3, "layer_02": 10}
    assert (of([1.0]).cpu() + of([2.0, 3.0, 10.0])).cpu().reduce() == merged.reduce()
    assert json.loads(json.dumps(merged.reduce())) == merged.reduce()


def test_merging_changes_neither_side_and_keeps_no_graph():
    x = torch.ones((), requires_grad=True)
    first = Metrics.sum("n", x * 2)
    assert (first + first)["n"] == 4
    assert first["n"] == 2
    assert (Metrics() + first).reduce() == {"n": 2}
    assert Metrics().reduce() == {}
    assert all(not part.requires_grad for _, _, parts in first._records for part in parts)


def test_counts_beyond_float32_stay_exact():
    assert sum(Metrics.sum("n", torch.tensor(n)) for n in (2.0**24, 1.0, 1.0))["n"] == 2**24 + 2


def test_nothing_measured_reads_as_the_neutral_float():
    nothing = Metrics.mean("mismatch/ratio_mean", 0, 0) + Metrics.max("mismatch/ratio_max", -math.inf)
    reduced = (nothing + Metrics.min("own", math.inf)).reduce()
    assert reduced == {"mismatch/ratio_mean": 1, "mismatch/ratio_max": 1, "own": 0}
    assert {type(value) for value in reduced.values()} == {float}


def test_a_nan_survives_in_either_order():
    parts = [Metrics.max("x", 1), Metrics.max("x", math.nan)]
    assert math.isnan(sum(parts)["x"])
    assert math.isnan(sum(reversed(parts))["x"])


def test_tables_add_cell_by_cell():
    table = Metrics.table("counts", torch.tensor([[1, 2], [3, 4]]))
    assert (table + table).reduce().tables == {"counts": [[2, 4], [6, 8]]}


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        (lambda: Metrics.sum("x", 1) + Metrics.max("x", 1), "both a sum and a max"),
        (lambda: Metrics.sum("mismatch/k1", 1), "registered as a mean"),
        (lambda: Metrics.mean("x", torch.ones(2), 2), "given a vector"),
        (lambda: Metrics.means("x_*", [1, 2], [1]), "as many counts as totals"),
        (lambda: Metrics.histogram("x", [1, 2]), "0 registered edges"),
    ],
)
def test_misuse_is_named(metrics, message):
    with pytest.raises(ReplayError, match=message):
        metrics().reduce()


def test_quantiles_interpolate_inside_a_bin():
    histogram = Histogram(edges=(0, 1, 2, 4), counts=(2, 0, 2))
    assert [histogram.quantile(share) for share in (0, 0.25, 0.75, 1)] == [0, 0.5, 3, 4]


def test_the_registry_is_consistent():
    assert len(REGISTRY) == len(ENTRIES)
    for entry in ENTRIES:
        assert entry.meaning
        assert describe(entry.bucket_key(0)) is entry
        assert entry.source is None or REGISTRY[entry.source].reduction in ("histogram", "table")
    assert describe("no/such_key") is None


def test_the_metrics_page_is_current():
    path = Path(__file__).parents[2] / "docs" / "metrics.md"
    assert path.read_text(encoding="utf-8") == page(), "Run: python -m replay.metrics > docs/metrics.md"
