"""A target in another mount namespace, where this one has other files at the same paths."""

import shutil
import subprocess
from pathlib import Path

import pytest

import ptcap
from tests.capture.hardware.rig import CPU, process, steps
from tests.support import tool

every_backend = pytest.mark.parametrize("backend", ["software", "perf", "direct"])
MOUNT = 'mount -t tmpfs none "$0" && cp "$1" "$0/app" && shift && exec "$0/app" "$@"'


@pytest.fixture
def home(rig):
    if subprocess.run([tool("unshare"), "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not allowed")
    (rig.directory / "home").mkdir()
    shutil.copy("/bin/true", rig.directory / "home/app")
    return rig.directory / "home"


def saved_apps(rig):
    mappings = ptcap.load(rig.output).mappings
    return [m.image and m.image.read_bytes() for m in mappings if m.filename.endswith("/app")]


@every_backend
def test_attaching_saves_the_containers_file(rig, home):
    program, *rest = steps("crowd", "doze", "ask", "?", "end", 7)
    with process(["unshare", "-Urm", "sh", "-c", MOUNT, home, program, *rest]) as target:
        rig.run("--cpu", CPU, "--duration", "300ms", target.pid, verb="attach")
    assert saved_apps(rig) == [Path(program).read_bytes()]


@every_backend
def test_one_name_may_stand_for_two_files(rig, home):
    inside = ["unshare", "-Urm", "sh", "-c", MOUNT, home, *steps("ask", "?")]
    with rig.start("--cpu", CPU, "--", "sh", "-c", '"$0/app"; "$@"', home, *inside) as running:
        running.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            running.wait(0.5)
        running.communicate(b"\n")
    assert saved_apps(rig) == [Path(path).read_bytes() for path in ("/bin/true", steps()[0])]
