import itertools

import numpy as np
import pytest
import torch

from replay import ReplayError
from replay.rollouts.routes import check_routes


def by_definition(routes, may_repeat):
    """The layers left at zero, or None if the routes are bad."""
    layers = [[row for row in layer if set(row) != {-1}] for layer in routes.transpose(1, 0, 2).tolist()]
    zero = [index for index, rows in enumerate(layers) if rows and all(set(row) == {0} for row in rows)]
    for index, rows in enumerate(layers):
        must_differ = index not in zero and index not in may_repeat
        if any(-1 in row or (must_differ and len(set(row)) < len(row)) for row in rows):
            return None
    return None if zero and len(zero) == sum(map(bool, layers)) else zero


@pytest.mark.parametrize("may_repeat", [(), (1,)])
def test_every_small_payload_is_judged_as_the_definition_says(may_repeat):
    for rows in itertools.product([(-1, -1), (0, 0), (1, 1), (0, 1), (0, -1), (-1, 1)], repeat=4):
        routes = np.array(rows, np.int16).reshape(2, 2, 2)
        try:
            found = check_routes(routes, may_repeat=may_repeat)
        except ReplayError:
            found = None
        assert found == by_definition(routes, may_repeat), routes.tolist()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int16, torch.int64], ids=str)
def test_ids_are_checked_against_the_number_of_experts(dtype):
    routes = torch.tensor([[[0, 0], [1, 7]], [[0, 0], [8, 2]]], dtype=dtype)
    assert check_routes(routes, num_experts=9) == [0]
    assert check_routes(routes[:0], num_experts=9) == []
    with pytest.raises(ReplayError, match="id 8 at position 1, layer 1 is out of range"):
        check_routes(routes, num_experts=8)
