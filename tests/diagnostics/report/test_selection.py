import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models

from replay.diagnostics.report.figures import even_bins
from replay.diagnostics.report.snapshot import MAP_COLUMNS, WORST_TOKENS, Snapshot, take_snapshot
from replay.diagnostics.text import ScoredTokens, token_texts
from replay.metrics import Histogram

PROMPT = 10


def sequence(trainer, disagreement=None, origin="here"):
    trainer = np.array(trainer, dtype=float)
    texts = lambda start, end: [f"[{position}]" for position in range(start, end)]  # noqa: E731
    return ScoredTokens(origin, float("nan"), PROMPT, texts, np.full(len(trainer), -1.0), trainer, lambda: disagreement)


def test_a_large_step_gives_a_small_file_that_keeps_its_one_bad_token(tmp_path):
    noise = np.random.default_rng(0).normal(-1, 0.01, (40, 5000))
    noise[17, 3001] = -9
    snapshot = take_snapshot(3, [sequence(row, origin=str(index)) for index, row in enumerate(noise)], None)
    worst, completion = snapshot.worst_tokens[0], snapshot.completions[0]
    assert (worst.origin, worst.position, worst.text, worst.trainer) == ("17", 3011, "[3011]", -9)
    assert worst.context.endswith("[3009][3010]")
    assert (-1, -9) in snapshot.pairs
    assert completion.tokens[3011 - completion.start].log_ratio == -8
    expected = np.sort(np.abs(noise + 1), axis=None)[::-1][:WORST_TOKENS]
    assert [abs(token.trainer - token.sampler) for token in snapshot.worst_tokens] == pytest.approx(expected, abs=1e-6)

    snapshot.save(tmp_path / "tokens.json")
    assert (tmp_path / "tokens.json").stat().st_size < 200_000
    assert Snapshot.load(tmp_path / "tokens.json") == snapshot


def test_the_router_map_averages_only_what_was_recorded():
    long, short = np.zeros((2 * MAP_COLUMNS, 2)), np.ones((PROMPT, 2))
    long[:, 0] = short[:, 0] = long[4:6] = short[4:6] = long[2] = np.nan
    sequences = [sequence([-1] * (len(table) + 1 - PROMPT), table) for table in (long, short)]
    stored = take_snapshot(0, sequences, None).router_map
    assert (stored.layers, stored.width) == ([1], 2)
    assert stored.shares[0][:6] == [0.5, 0.6667, None, 0.5, 0.5, 0]


def test_copies_of_one_completion_are_listed_once_but_all_plotted():
    snapshot = take_snapshot(0, [sequence([-2.0])] * 8, None)
    assert (len(snapshot.completions), len(snapshot.worst_tokens), len(snapshot.pairs)) == (1, 1, 8)


def test_nothing_to_show_is_not_an_error():
    snapshot = take_snapshot(0, [sequence([]), sequence([np.nan, -np.inf])], None)
    assert snapshot == Snapshot(0, None, [], None, [], [])


def test_even_bins_spread_a_wide_bin_and_fold_in_the_tails():
    counts, edges = even_bins(Histogram((-8.0, -4.0, -1.0, 1.0, 4.0, 8.0), (5, 0, 61, 0, 2)), 1.0)
    np.testing.assert_allclose(counts, [6, *[1] * 59, 3])
    assert (edges[0], edges[-1]) == (-1, 1)


def test_token_texts_keep_spaces_and_whole_characters():
    pieces = ["▁to", "▁be", "<0xE4>", "<0xB8>", "<0xAD>", "!"]
    tokenizer = Tokenizer(models.WordLevel({piece: index for index, piece in enumerate(pieces)}))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    assert token_texts(tokenizer.decode, range(6), 1, 6) == [" be", "", "", "中", "!"]
    assert token_texts(None, [7, 8], 1, 2) == ["<8>"]
