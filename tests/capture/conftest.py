import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("tests.capture.hardware.rig")


@pytest.fixture
def backend():
    """For the tests of what both backends share, which take the quicker."""
    return "direct"


@pytest.fixture
def rig(backend):
    """Not in tmp_path, which another user cannot reach."""
    from tests.capture.hardware.rig import Rig

    with tempfile.TemporaryDirectory(prefix="ptcap-rig-") as directory:
        rig = Rig(Path(directory), backend)
        yield rig
        left = rig.processes()
        for process in left:
            process.kill()
        assert not left, "a process was left behind"
        assert not list(rig.directory.glob(".*")), "a half-made session was left behind"
