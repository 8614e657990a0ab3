import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite(
    "tests.support", "tests.capture.software.helpers", "tests.decode.views"
)


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="also run the long soak tests")


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--soak"):
        items[:] = [item for item in items if "soak" not in item.keywords]


@pytest.fixture
def cut_every(monkeypatch):
    """A function that sets the size of the pieces in which a trace is decoded."""
    return lambda size: monkeypatch.setattr("ptcap.decode.pieces.PIECE_SIZE", size)
