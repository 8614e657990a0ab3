import pytest

from ptcap.decode import pieces

pytest.register_assert_rewrite("tests.decode.views")


@pytest.fixture
def cut_every(monkeypatch):
    """A function that sets the size of the pieces."""
    return lambda size: monkeypatch.setattr(pieces, "PIECE_SIZE", size)
