import gc
import json
import math
import weakref
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
import wandb

import replay
from replay.diagnostics.report.runs import read_runs
from replay.integrations.monitor import Monitor
from replay.integrations.wandb.log import QUIET_STEPS, Watch
from tests.diagnostics.report import steps
from tests.diagnostics.report.steps import BAD_GAP, BAD_INDEX, BAD_LAYER, BAD_POSITIONS, BAD_SAMPLE, Tokenizer, scored
from tests.distributed import run_ranks
from tests.integrations.offline_wandb import private_wandb, read_run  # noqa: F401
from tests.models import tiny_model
from tests.rollout_factory import sample_experiences


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def snapshot(folder):
    return read_runs([folder])[0].snapshot


@pytest.fixture(scope="module")
def own_loop(private_wandb, tmp_path_factory):  # noqa: F811
    """Six steps beside a user who logs to the same run: first with `step=`, then twice a step without."""
    folder = tmp_path_factory.mktemp("own-loop")
    batch, scores, metrics = scored()
    with wandb.init(dir=folder) as run, Monitor(tokenizer=Tokenizer(), views_every=3) as monitor:
        for step in range(6):
            reduced = monitor.log(metrics, step, batch=batch, scores=scores)
            if step < 3:
                run.log({"theirs": step}, step=step)
            else:
                run.log({"theirs": step})
                run.log({"extra": step})
    return read_run(folder), reduced


def test_every_metric_but_those_of_empty_buckets_reaches_wandb_at_every_step(own_loop):
    recorded, reduced = own_loop
    empty = [key for key, value in reduced.items() if "/share_" in key and value == 0]
    stand_ins = {key.replace("share", name) for key in empty for name in ("k1", "k3")}
    assert "mismatch_by_position/k3_4096-up" in stand_ins
    assert not any(recorded.column(key) for key in stand_ins)
    for key in reduced.keys() - stand_ins:
        assert recorded.column(key) == dict.fromkeys(range(6), pytest.approx(reduced[key])), key
        assert recorded.step_keys[key] == "step"


def test_wandb_shows_no_perfect_score_where_nothing_was_measured(private_wandb, tmp_path):  # noqa: F811
    batch, scores, metrics = scored(routes=False)
    masked = replay.policy_loss(scores.logprobs, batch.sampler_logprobs, batch.rewards, batch.mask & False).metrics
    with wandb.init(dir=tmp_path), Monitor() as monitor:
        for step, logged in [(0, metrics), (1, masked), (2 + QUIET_STEPS, metrics)]:
            monitor.log(logged, step)
    recorded = read_run(tmp_path)
    assert recorded.column("routing/replayed_share")[0] == recorded.column("mismatch/tokens")[1] == 0
    assert not recorded.column("routing/disagreement")
    assert list(recorded.column("mismatch/k3")) == list(recorded.column("mismatch/log_ratio")) == [0, 2 + QUIET_STEPS]
    assert len(recorded.alerts) == 1


@pytest.mark.parametrize("tokens_first", [True, False])
def test_calls_that_share_a_step_give_the_views_of_one_call(private_wandb, tmp_path, tokens_first):  # noqa: F811
    batch, scores, metrics = scored(slice(0, 3))
    loss = replay.policy_loss(scores.logprobs, batch.sampler_logprobs, batch.rewards, batch.mask).metrics
    Monitor(output_dir=tmp_path / "one").log(metrics, 0, batch=batch, scores=scores)
    calls = [{"metrics": scores.metrics, "batch": batch, "scores": scores}, {"metrics": loss}]
    with wandb.init(dir=tmp_path), Monitor(output_dir=tmp_path / "two") as monitor:
        for call in calls if tokens_first else reversed(calls):
            monitor.log(step=0, **call)
        assert snapshot(tmp_path / "two") == snapshot(tmp_path / "one")
    assert snapshot(tmp_path / "two") == snapshot(tmp_path / "one")
    recorded = read_run(tmp_path)
    for key in ("worst_tokens", "routing_disagreement_layer_table", "mismatch_by_position_k3_table"):
        assert recorded.table(f"views/{key}", 0)


def test_steps_that_were_not_observed_do_not_wipe_out_the_tokens(tmp_path):
    batch, scores, metrics = scored(slice(0, 3))
    with Monitor(output_dir=tmp_path, views_every=2) as monitor:
        for step in range(4):
            if step == 1:
                monitor.observe(batch, scores)
            monitor.log(metrics, step)
    assert (snapshot(tmp_path).step, len(snapshot(tmp_path).pairs)) == (1, batch.mask.sum())


def test_the_users_own_rows_are_not_dropped(own_loop):
    assert [row["theirs"] for row in own_loop[0].rows if "theirs" in row] == [0, 1, 2, 3, 4, 5]


HOSTS = {
    "step=": lambda run, step: run.log({"theirs": step}, step=step),
    "step= and commit": lambda run, step: run.log({"theirs": step}, step=step, commit=True),
    "no step": lambda run, step: run.log({"theirs": step}),
    "odd steps": lambda run, step: step % 2 and run.log({"theirs": step}, step=step, commit=True),
}


def test_no_row_is_lost_beside_a_host_that_logs_before_or_after(private_wandb, tmp_path):  # noqa: F811
    orders = [(host, first) for host in HOSTS for first in (True, False)]
    for number, (host, is_first) in enumerate(orders):
        with wandb.init(dir=tmp_path / str(number)) as run, Monitor() as monitor:
            for step in (1, 2, 3):
                calls = [partial(HOSTS[host], run, step), partial(monitor.log, {"ours": step}, step)]
                for call in calls if is_first else reversed(calls):
                    call()
                assert run.summary["ours"] == step
        recorded = read_run(tmp_path / str(number))
        assert recorded.column("ours") == {1: 1, 2: 2, 3: 3}, (host, is_first)
        theirs = [row["theirs"] for row in recorded.rows if "theirs" in row]
        assert theirs == ([1, 3] if host == "odd steps" else [1, 2, 3]), (host, is_first)


def test_rows_arrive_beside_those_that_wandb_reads_from_tensorboard(private_wandb, tmp_path):  # noqa: F811
    from torch.utils import tensorboard

    wandb.tensorboard.patch(root_logdir=str(tmp_path))  # or wandb waits ten seconds for other folders
    try:
        with (
            wandb.init(dir=tmp_path, sync_tensorboard=True) as run,
            Monitor() as monitor,
            tensorboard.SummaryWriter(str(tmp_path / "events")) as writer,
        ):
            for step in range(4):
                writer.add_scalar("theirs", step, step)
                monitor.log({"ours": step}, step)
                assert run.step > step
    finally:
        wandb.tensorboard.unpatch()
    recorded = read_run(tmp_path)
    assert recorded.column("ours") == {step: step for step in range(4)}
    assert [row[key] for row in recorded.rows for key in row if key.endswith("theirs")] == [0, 1, 2, 3]


def test_with_commit_each_step_is_written_before_the_next(private_wandb, tmp_path):  # noqa: F811
    with wandb.init(dir=tmp_path) as run, Monitor(commit=True) as monitor:
        for step in range(3):
            monitor.log({"ours": step}, step)
            assert run.step == step + 1
    assert read_run(tmp_path).column("ours") == {0: 0, 1: 1, 2: 2}


def test_the_histogram_holds_every_token_and_shows_the_outlier(own_loop):
    recorded, reduced = own_loop
    histogram = recorded.column("mismatch/log_ratio")[1]
    counts, edges = histogram["values"], histogram["bins"]
    assert sum(counts) == pytest.approx(reduced["mismatch/tokens"])
    assert sum(count for count, edge in zip(counts, edges, strict=False) if edge > 1) == pytest.approx(1)


def test_views_come_first_then_periodically_and_at_the_end(own_loop):
    assert list(own_loop[0].column("views/worst_tokens")) == [0, 3, 5]


def test_the_table_names_the_worst_token(own_loop):
    worst = own_loop[0].table("views/worst_tokens", 5)[0]
    sample = steps.experiences()[BAD_SAMPLE]
    assert (worst["sample"], worst["position"]) == (f"line {BAD_SAMPLE}", sample.prompt_length + BAD_INDEX)
    assert worst["log_ratio"] == pytest.approx(-BAD_GAP, abs=1e-4)
    assert worst["sampler_prob"] == pytest.approx(sample.logprobs[BAD_INDEX].exp().item(), rel=1e-4)
    assert worst["token"].startswith("</script>") and "\x1b" not in worst["token"]


def test_charts_hold_the_metrics_and_no_empty_buckets(own_loop):
    recorded, reduced = own_loop
    by_layer = recorded.table("views/routing_disagreement_layer_table", 0)
    assert max(by_layer, key=lambda row: row["value"])["bucket"] == f"{BAD_LAYER:02d}"
    by_position = recorded.table("views/mismatch_by_position_k3_table", 0)
    assert by_position == [{"bucket": "0000-0015", "value": pytest.approx(reduced["mismatch/k3"])}]


def test_a_metric_that_stays_unhealthy_alerts_once(own_loop):
    (alert,) = own_loop[0].alerts
    assert alert.level == "WARN" and len(alert.title) <= 64
    assert "At step 0" in alert.text and "mismatch/k3 is" in alert.text and "at most 0.01" in alert.text


def test_alerts_return_only_after_a_quiet_stretch():
    watch = Watch()
    unhealthy = {3, 4, 6, 7 + QUIET_STEPS}
    fired = [step for step in range(40) if watch.check({"mismatch/k3": 0.5 if step in unhealthy else 0.001}, step)]
    assert fired == [3, 7 + QUIET_STEPS]


def test_a_rarely_logged_metric_that_never_recovered_does_not_alert_again():
    watch = Watch()
    assert [bool(watch.check({"mismatch/k3": 0.5}, step)) for step in (0, 100, 200)] == [True, False, False]


def test_nan_alerts_even_without_a_range():
    assert "mine/loss is not finite" in Watch().check({"mine/loss": math.nan, "mine/other": 1e9}, 0).text


def test_an_alert_brings_the_tokens_of_its_step(tmp_path):
    monitor = Monitor(output_dir=tmp_path)
    for step, rows in enumerate([slice(0, 3), slice(0, 3), slice(3, 6)]):
        batch, scores, metrics = scored(rows)
        monitor.log(metrics, step, batch=batch, scores=scores)
        assert snapshot(tmp_path).step == (2 if step == 2 else 0)


def test_micro_batches_give_the_views_of_the_whole_batch(tmp_path):
    for name, splits in {"whole": [slice(None)], "split": [slice(0, 1), slice(1, 5), slice(5, 6)]}.items():
        monitor, total = Monitor(output_dir=tmp_path / name), replay.Metrics()
        for batch, scores, metrics in map(scored, splits):
            monitor.observe(batch, scores)
            total += metrics
        monitor.log(total, 0)
    whole, split = snapshot(tmp_path / "whole"), snapshot(tmp_path / "split")
    assert whole.router_map == split.router_map
    torch.testing.assert_close(torch.tensor(whole.pairs), torch.tensor(split.pairs))
    assert whole.worst_tokens[0].origin == split.worst_tokens[0].origin == f"line {BAD_SAMPLE}"


def test_the_router_map_lights_up_at_the_planted_routes_only(tmp_path):
    batch, scores, metrics = scored()
    Monitor(output_dir=tmp_path).log(metrics, 0, batch=batch, scores=scores)
    shares = torch.tensor(snapshot(tmp_path).router_map.shares)
    expected = torch.zeros_like(shares)
    expected[BAD_LAYER, BAD_POSITIONS] = 1
    assert shares.equal(expected)


def test_routes_that_were_not_replayed_give_no_map(tmp_path):
    batch, scores, metrics = scored(routes=False)
    Monitor(output_dir=tmp_path).log(metrics, 0, batch=batch, scores=scores)
    assert snapshot(tmp_path).router_map is None


@pytest.mark.parametrize(
    ("family", "options", "layers"), [("llama", {}, None), ("qwen3_moe", {"mlp_only_layers": [1]}, [0, 2])]
)
def test_dense_layers_and_masked_tokens_stay_out_of_the_views(tmp_path, family, options, layers):
    model = tiny_model(family, **options)
    (sample,) = sample_experiences(model, prompts=1, group_size=1, lengths=(3, 3))
    batch = replay.collate([replace(sample, action_mask=[True, False, True])])
    Monitor(output_dir=tmp_path).log({}, 0, batch=batch, scores=replay.score(model, batch))
    stored = snapshot(tmp_path)
    assert (stored.router_map and stored.router_map.layers) == layers
    assert [token.log_ratio is None for token in stored.completions[0].tokens] == [False, True, False]
    assert len(stored.pairs) == len(stored.worst_tokens) == 2


def test_observing_keeps_neither_the_graph_nor_the_recorded_routes():
    batch = replay.collate([replace(each) for each in steps.experiences()])
    scores = replay.score(steps.model(), batch)
    alive = [weakref.ref(scores.logprobs), weakref.ref(batch.experiences[0])]
    monitor = Monitor()
    monitor.observe(batch, scores)
    del batch, scores
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


def test_the_file_is_strict_json_and_survives_a_killed_run(tmp_path):
    (tmp_path / "metrics.jsonl").write_text('{"step": 0, "a": 1}\n{"step": 1, "a"')
    Monitor(output_dir=tmp_path).log({"a": math.inf, "b": torch.tensor(2)}, 1)
    assert lines(tmp_path) == [{"step": 0, "a": 1}, {"step": 1, "a": None, "b": 2}]


def test_half_a_line_from_a_failed_write_does_not_spoil_the_next(tmp_path):
    monitor = Monitor(output_dir=tmp_path)
    monitor.log({"a": 1}, 0)
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1, "a"')
    monitor.log({"a": 3}, 2)
    assert lines(tmp_path) == [{"step": 0, "a": 1}, {"step": 2, "a": 3}]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Monitor(views_every=0), "views_every"),
        (lambda: Monitor(tokenizer="gpt2"), "decode"),
        (lambda: Monitor().log({}, 1.5), "whole number"),
        (lambda: Monitor().log([1.0], 1), "dict of numbers"),
        (lambda: Monitor().log({"a": "text"}, 1), "'a' must be one number"),
        (lambda: Monitor().log({"a": torch.ones(2)}, 1), "'a' must be one number"),
        (lambda: Monitor().log({"step": 2}, 1), "other than 'step'"),
        (lambda: Monitor().log({}, 1, batch=scored()[0]), "both batch and scores"),
        (lambda: Monitor().observe(scored(slice(0, 2))[0], scored()[1]), "micro-batch that was scored"),
        (lambda: Monitor(output_dir=__file__).log({}, 1), "another output_dir"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(replay.ReplayError, match=message):
        call()


def log_own_half(rank, folder):
    with Monitor(output_dir=folder) as monitor:
        return monitor.log(replay.Metrics.mean("reward/mean", [1.0, 9.0][rank], [1, 3][rank]), 7)["reward/mean"]


def test_ranks_reduce_together_and_only_one_writes(tmp_path):
    assert run_ranks(log_own_half, tmp_path) == [2.5, 2.5]
    assert lines(tmp_path) == [{"step": 7, "reward/mean": 2.5}]


def test_the_documented_loop_runs(private_wandb, tmp_path, monkeypatch):  # noqa: F811
    page = (Path(__file__).parents[2] / "docs" / "dashboards.md").read_text(encoding="utf-8")
    model = tiny_model()
    given = {"tokenizer": Tokenizer(), "model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    monkeypatch.chdir(tmp_path)
    exec(page.split("```python")[1].split("```")[0], given | {"batches": [replay.collate(steps.experiences())] * 2})
    assert list(read_run(private_wandb).column("reward/mean")) == [0, 1]
    assert snapshot(tmp_path / "runs" / "mine").step == 1
