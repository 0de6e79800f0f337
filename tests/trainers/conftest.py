import pytest


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    from tests.trainers.runs import Workshop

    return Workshop(tmp_path_factory.mktemp("workshop"))
