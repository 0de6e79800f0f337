from contextlib import ExitStack

import pytest

from replay.samplers import SamplerConfig, build_sampler, connection
from tests.models import tiny_model


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(autouse=True)
def no_pause_between_attempts(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_DELAY", 0.0)


@pytest.fixture
def serve(model, tmp_path):
    """Gives a sampler for fake servers, and closes all after the test."""
    with ExitStack() as stack:
        entered = []

        def serve(*fakes, policy=model, server=None, stop=(2,), **settings):
            entered.extend(stack.enter_context(fake) for fake in fakes if fake not in entered)
            server = {"url": [fake.url for fake in fakes], "weights_dtype": "float32", "retries": 2, **(server or {})}
            config = SamplerConfig(kind=fakes[0].kind, server=server, **settings)
            return stack.enter_context(build_sampler(config, policy, stop_token_ids=stop, output_dir=tmp_path))

        yield serve


@pytest.fixture
def connect(serve):
    """`serve`, by disk, as if the server's own weights had been pushed as version 0, which saves most tests a push."""

    def connect(fake, *, server=None, **settings):
        sampler = serve(fake, server={"transport": "disk", "verify": False, **(server or {})}, **settings)
        sampler.version, fake.version = 0, "0"
        return sampler

    return connect
