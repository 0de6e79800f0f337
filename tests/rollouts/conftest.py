import warnings

import pytest

from replay import ReplayWarning


@pytest.fixture(autouse=True)
def warnings_are_expected(request):
    """A fallback must be asked for with `pytest.warns`, or ignored on purpose."""
    with warnings.catch_warnings():
        if not request.node.get_closest_marker("filterwarnings"):
            warnings.simplefilter("error", ReplayWarning)
            warnings.filterwarnings("ignore", "A request leaves out", ReplayWarning)
        yield
