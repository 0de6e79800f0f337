import random

import pytest

from trainers.batching import Item, deal


def items_of(groups):
    lengths = [(group, length) for group, members in enumerate(groups) for length in members]
    return [Item(number, group, length) for number, (group, length) in enumerate(lengths)]


@pytest.mark.parametrize("seed", range(30))
def test_every_sequence_runs_once_within_the_budget_and_ranks_take_equal_turns(seed):
    draw = random.Random(seed)
    items = items_of([[draw.randint(1, 90) for _ in range(draw.randint(1, 8))] for _ in range(draw.randint(0, 20))])
    budget, ranks = draw.choice([1, 60, 200, 1000]), draw.randint(1, 5)
    hands = deal(items, budget, ranks)
    assert len(hands) == ranks and len({len(hand) for hand in hands}) == 1 and hands[0]
    micro_batches = [numbers for hand in hands for numbers in hand]
    assert sorted(number for numbers in micro_batches for number in numbers) == list(range(len(items)))
    assert all(len(numbers) == 1 or sum(items[n].tokens for n in numbers) <= budget for numbers in micro_batches)


def test_a_group_that_fits_stays_together():
    items = items_of([[10, 20, 30], [25, 25], [5, 5, 5], [40, 20]])
    micro_batches = [numbers for hand in deal(items, 70, 2) for numbers in hand]
    for group in range(4):
        assert sum(any(items[number].group == group for number in numbers) for numbers in micro_batches) == 1


def test_one_group_is_split_so_that_no_rank_idles():
    assert deal(items_of([[10, 10, 10, 10]]), 1000, 2) == [[[0, 1]], [[2, 3]]]


def test_ranks_get_similar_loads():
    draw = random.Random(0)
    items = items_of([[draw.randint(100, 2000) for _ in range(8)] for _ in range(128)])
    loads = [sum(items[n].tokens for numbers in hand for n in numbers) for hand in deal(items, 16384, 8)]
    assert max(loads) < 1.03 * min(loads)


@pytest.mark.parametrize("seed", range(30))
def test_padded_micro_batches_are_charged_rows_times_longest(seed):
    draw = random.Random(seed)
    items = items_of([[draw.randint(1, 90) for _ in range(draw.randint(1, 8))] for _ in range(draw.randint(0, 20))])
    budget, ranks = draw.choice([1, 60, 200, 1000]), draw.randint(1, 5)
    hands = deal(items, budget, ranks, padded=True)
    assert len(hands) == ranks and len({len(hand) for hand in hands}) == 1 and hands[0]
    micro_batches = [numbers for hand in hands for numbers in hand]
    assert sorted(number for numbers in micro_batches for number in numbers) == list(range(len(items)))
    assert all(
        len(numbers) == 1 or len(numbers) * items[n].tokens <= budget for numbers in micro_batches for n in numbers
    )


def test_padded_micro_batches_hold_little_padding_and_give_ranks_similar_loads():
    draw = random.Random(0)
    items = items_of([[int(draw.lognormvariate(5.7, 0.8)) + 1 for _ in range(8)] for _ in range(256)])
    hands = deal(items, 16384, 4, padded=True)
    loads = [
        sum(len(numbers) * max((items[n].tokens for n in numbers), default=0) for numbers in hand) for hand in hands
    ]
    assert sum(loads) < 1.1 * sum(item.tokens for item in items)
    assert max(loads) < 1.1 * min(loads)
