"""--filter: what the kernel is asked, and the addresses that it would make of that."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import ptcap
from ptcap.capture.target import procfs
from ptcap.capture.target.code_places import Scope, resolve_filter
from tests.capture.hardware.rig import CPUS, both_backends, process, steps
from tests.support import build, tool

pytestmark = both_backends

MAPS_IT_AS_DATA_TOO = """
import ctypes, mmap, select, sys
ctypes.CDLL(sys.argv[1])
MAP_32BIT, file = 0x40, open(sys.argv[1])
below = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE | MAP_32BIT, mmap.PROT_READ)
print("?", flush=True)
while not select.select([0], [], [], 0.001)[0]: pass
sys.exit(7)
"""


def traced(rig, maps, path):
    """The range of the one filter, by the rule of the kernel's perf_addr_filter_apply()."""
    (text,) = {entry.text for entry in rig.pmu.log("filter")}
    offset, size = (int(number, 16) for number in re.match(r"filter (\w+)/(\w+)", text).groups())
    if "@" not in text:
        return range(offset, offset + size)
    for line in re.findall(rf"(\w+)-(\w+) \S+ (\w+) .* {re.escape(str(path))}", maps):
        start, end, mapped = (int(number, 16) for number in line)
        if mapped - size <= offset <= mapped + end - start:
            return range(first := start + offset - mapped, min(first + size, end))
    return None


def attach(rig, child, spec, status=0):
    return rig.run("--filter", spec, "--duration", "200ms", child.pid, verb="attach", status=status)


def test_a_function_and_a_library(rig):
    program = steps()[0]
    session = rig.record("--filter", "reached", "--filter", "libc")
    scope = Scope.at_start(program, {}, "/")
    places = sorted(resolve_filter("reached", scope) + resolve_filter("libc", scope))
    asked = rig.pmu.log("filter")
    assert {entry.cpu for entry in asked} >= set(CPUS)
    for entry in asked:
        ranges = [part.partition("@")[0] for part in entry.text.split(",")]
        assert (entry.errno, ranges) == (0, [f"filter {p.offset:#x}/{p.size:#x}" for p in places])
    assert f"@{program}" in session.config.filter


def test_a_whole_program_is_not_taken_for_its_headers(rig):
    program = os.path.realpath(tool("cat"))
    rig.record("--filter", program, target=[program, "/proc/self/maps"])
    (place,) = resolve_filter(program, Scope.at_start(program, {}, "/"))
    (code,) = place.spans(procfs.parse_executable_areas(rig.last.stdout.encode()))
    assert traced(rig, rig.last.stdout, program) in (code, code[1:])


def test_code_that_is_also_mapped_as_data(rig):
    library = build("hardware/library.c", "-shared", "-fPIC")
    with process([sys.executable, "-c", MAPS_IT_AS_DATA_TOO, library]) as child:
        if rig.backend == "perf":
            assert "also mapped as data" in attach(rig, child, "in_library", status=2).stderr
            return
        attach(rig, child, "in_library")
        (place,) = resolve_filter("in_library", Scope.of_process(child.pid))
        maps = Path(f"/proc/{child.pid}/maps").read_text()
        assert [traced(rig, maps, library)] == place.spans(procfs.executable_areas(child.pid))
    assert ptcap.load(rig.output).config.filter.endswith(f"@{library}")


def test_a_path_with_a_space(rig):
    program = shutil.copy(steps()[0], rig.directory / "a b")
    status = 125 if rig.backend == "perf" else 0
    done = rig.run("--filter", "reached", "--", program, status=status)
    assert ("pass --backend direct" in done.stderr) == (rig.backend == "perf")
    assert [entry.errno for entry in rig.pmu.log("filter")][:1] == ([] if status else [0])


@pytest.mark.parametrize("where", ["deleted", "in a container"])
def test_a_file_that_has_no_path_here(rig, where):
    home = rig.directory / "home"
    home.mkdir()
    script = 'cp "$1" "$0" && shift && exec "$0/steps" "$@"'
    command = ["sh", "-c", script, home, *steps("crowd", "doze", "ask", "?", "end", 7)]
    if where == "in a container":
        if subprocess.run([tool("unshare"), "-Urm", "true"], capture_output=True).returncode:
            pytest.skip("user namespaces are not allowed")
        command[:3] = "unshare", "-Urm", "sh", "-c", f'mount -t tmpfs none "$0" && {script}'
    with process(command) as child:
        (home / "steps").unlink(missing_ok=True)
        if rig.backend == "perf":
            assert "deleted or in a container" in attach(rig, child, "reached", status=2).stderr
        else:
            attach(rig, child, "reached")
            assert {entry.errno for entry in rig.pmu.log("filter")} == {0}
