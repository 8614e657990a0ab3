import contextlib
import os
import shutil
import tempfile

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
pytest.register_assert_rewrite(
    "tests.support", "tests.capture.software.helpers", "tests.decode.views"
)


def pytest_addoption(parser):
    parser.addoption("--soak", action="store_true", help="also run the long soak tests")
    parser.addoption(
        "--translations",
        choices=["warm", "empty", "off"],
        default="warm",
        help="the translation cache: one for the whole run, a new one for each test, or none",
    )


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers inherit it
        os.environ["PTCAP_CACHE"] = cache = tempfile.mkdtemp(prefix="ptcap-test-cache-")
        config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--soak"):
        items[:] = [item for item in items if not item.get_closest_marker("soak")]


@pytest.fixture(autouse=True, scope="module")
def shared_supervisors(request):
    """The soak run starts a supervisor for each recording."""
    from tests import supervisors

    with contextlib.nullcontext() if request.config.getoption("--soak") else supervisors.shared():
        yield


@pytest.fixture
def cut_every(monkeypatch):
    """A function that sets the size of the pieces in which a trace is decoded."""
    monkeypatch.setattr("ptcap.answers.last_session._last", {})
    monkeypatch.setattr("ptcap.answers.last_session.SMALL", -1)  # it would keep the first cuts
    return lambda size: monkeypatch.setattr("ptcap.decode.pieces.PIECE_SIZE", size)


@pytest.fixture(autouse=True)
def translations(request, monkeypatch):
    how = request.config.getoption("--translations")
    if how == "off":
        from tests.capture.software import helpers

        monkeypatch.setitem(helpers.DEFAULTS, "no_cache", True)
    if how == "warm":
        yield
        return
    with tempfile.TemporaryDirectory(prefix="ptcap-test-cache-") as cache:
        monkeypatch.setenv("PTCAP_CACHE", cache)
        yield
