import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """An empty build-id cache, in place of the user's."""
    path = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("PERF_BUILDID_DIR", str(path))
    return path
