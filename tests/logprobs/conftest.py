import pytest

from replay.logprobs import restricted, sources


@pytest.fixture(autouse=True)
def small_tiles(request, monkeypatch):
    """Tiny vocabularies then span several tiles and chunks, the last one short."""
    if "real_tiles" not in request.fixturenames:
        monkeypatch.setattr(sources, "NARROWEST_TILE", 16)
        monkeypatch.setattr(sources, "CPU_TILE", 64)
        monkeypatch.setattr(restricted, "ENTRIES_PER_MEMBER", 0)


@pytest.fixture
def real_tiles():
    """Ask for this to keep the shipped tile sizes."""
