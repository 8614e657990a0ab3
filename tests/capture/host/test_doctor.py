"""`ptcap doctor`, by its real probes."""

import errno
import json
import os
import subprocess
import sys

import pytest

import ptcap
from ptcap.capture.host import machine
from ptcap.capture.host.perf_tool import find_perf
from tests.capture.host.mocks import PERF_EVENT_OPEN, PTRACE, denying
from tests.support import NOBODY, PTCAP, ptcap_command, tool, unprivileged
from tests.virtual_pmu import VirtualPmu


def doctor(*prefix, env=None, options=(), status=0):
    command = [*prefix, *PTCAP, "doctor", "--json", *options]
    done = subprocess.run(command, env=env, capture_output=True, text=True, check=False)
    assert done.returncode == status, done.stderr
    report = json.loads(done.stdout)
    return report | {check["name"]: check for check in report["checks"]}


@pytest.fixture
def no_pmu(tmp_path):
    return {**os.environ, "SYSFS_PATH": str(tmp_path)}


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return str(path)


def test_without_pt_the_software_backend_records(no_pmu):
    report = doctor(env=no_pmu)
    assert (report["backends"], report["default_backend"]) == (["software"], "software")
    assert report["pt"] is None
    assert not report["pmu"]["ok"]
    assert f"fix: {report['pmu']['remedy']}" in ptcap_command("doctor", env=no_pmu).stdout


def test_the_library_says_what_the_command_says():
    found, report = ptcap.capabilities(), doctor(status=0)
    assert list(found.backends) == report["backends"]
    assert [check.name for check in found.checks] == [check["name"] for check in report["checks"]]


def test_with_pt_its_capabilities_are_listed(tmp_path):
    tool("perf")
    pmu = VirtualPmu(tmp_path / "pmu", caps={"ptwrite": 1, "cycle_thresholds": 0x13})
    report = doctor(env=pmu.env)
    assert report["backends"] == ["perf", "direct", "software"]
    assert report["default_backend"] == "perf"
    assert report["pt"]["mtc_periods"] == [0, 3, 6, 9]
    assert report["pt"]["num_address_ranges"] == 2
    assert (report["pt"]["ptwrite"], report["pt"]["tnt_disable"]) == (True, False)
    lines = [
        " ".join(line.split()) for line in ptcap_command("doctor", env=pmu.env).stdout.split("\n")
    ]
    assert {"CYC thresholds (cyc_thresh) 0-1,4", "PTWRITE (ptw) yes", "CR3 filter yes"} < set(lines)


def test_busy_pt_stops_auto(tmp_path):
    pmu = VirtualPmu(tmp_path / "pmu", open_errno=errno.EBUSY)
    report = doctor(env=pmu.env, status=1)
    assert (report["backends"], report["default_backend"]) == (["software"], None)
    assert "busy" in report["access"]["detail"]
    assert "--backend software" in ptcap_command("doctor", env=pmu.env, status=1).stdout


def test_an_unprivileged_user_has_a_budget(tmp_path):
    limit = [tool("prlimit"), "--memlock=65536"]
    report = doctor(*limit, *unprivileged(), env=VirtualPmu(tmp_path / "pmu").env)
    with open("/proc/sys/kernel/perf_event_paranoid") as file:
        paranoid = int(file.read())
    assert report["kernel-tracing"]["ok"] == (paranoid < 2)
    assert ("no limit" in report["locked-memory"]["detail"]) == (paranoid < 0)


@pytest.mark.parametrize("code", [errno.EPERM, errno.EACCES, errno.ENOSYS])
def test_a_seccomp_filter_on_perf_event_open(tmp_path, code):
    env = VirtualPmu(tmp_path / "pmu").env | {"KUBERNETES_SERVICE_HOST": "set"}
    access = doctor(*denying(PERF_EVENT_OPEN, code), env=env, status=1)["access"]
    assert access["detail"] == "the container's seccomp filter blocks perf_event_open"
    assert "--cap-add PERFMON" in access["remedy"]


def test_a_seccomp_filter_on_ptrace(no_pmu):
    report = doctor(*denying(PTRACE), env=no_pmu, status=1)
    assert report["backends"] == []
    assert "seccomp filter blocks ptrace" in report["ptrace"]["detail"]


def test_without_perf_the_direct_backend_records(tmp_path):
    report = doctor(env=VirtualPmu(tmp_path / "pmu").env | {"PATH": str(tmp_path)})
    assert report["default_backend"] == "direct"
    assert report["perf"]["detail"] == "perf is not installed"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("echo 'WARNING: perf not found for kernel 9' >&2; exit 2", "wrapper script.*not found"),
        ("echo --event --output", "too old"),
        ("echo hello", "is not perf"),
    ],
)
def test_a_perf_that_cannot_record(tmp_path, text, cause):
    with pytest.raises(ptcap.UnavailableError, match=cause):
        find_perf(script(tmp_path / "perf", text))


def test_a_perf_that_is_no_program(tmp_path):
    with pytest.raises(ptcap.UnavailableError, match="is not a program"):
        find_perf(str(tmp_path / "absent"))
    (tmp_path / "junk").write_bytes(b"\0junk")
    (tmp_path / "junk").chmod(0o755)
    with pytest.raises(ptcap.UnavailableError, match=r"does not run \(Exec format error"):
        find_perf(str(tmp_path / "junk"))


def test_a_wrapper_that_works_is_a_perf(tmp_path):
    wrapper = script(tmp_path / "perf", f'exec {tool("perf")} "$@"')
    assert doctor(options=["--perf", wrapper])["perf"]["detail"].startswith(f"{wrapper} (perf v")


def test_choosing_software_imports_no_probe(no_pmu):
    code = (
        "import sys; before = set(sys.modules); from ptcap.capture.host import choose_backend; "
        "print(choose_backend('auto')[0], *set(sys.modules) - before)"
    )
    backend, *imported = subprocess.check_output([sys.executable, "-c", code], env=no_pmu).split()
    assert backend == b"software"
    assert not {b"ctypes", b"subprocess", b"dataclasses"} & set(imported)


USE_UP_THE_BUDGET = """
import contextlib, os, subprocess, sys
from ptcap.capture.host.perf_event import Area, open_event
from ptcap.reader.perfdata.event_attr import EventAttr, Flag
with contextlib.suppress(PermissionError):
    while True:
        Area(event := open_event(EventAttr(1, 9, flags=Flag.USER_ONLY)), 9 * 4096)
        os.close(event)
sys.exit(subprocess.call(sys.argv[1:]))
"""


def test_other_recordings_hold_the_locked_memory(tmp_path):
    """As a user of its own, so that no other test goes short."""
    if os.getuid() or machine.setting("perf_event_paranoid") not in (0, 1, 2):
        pytest.skip("this needs root, and a perf_event_paranoid that limits other users")
    stranger = [word.replace(str(NOBODY), "54321") for word in unprivileged()]
    prefix = [tool("prlimit"), "--memlock=0", *stranger, sys.executable, "-c", USE_UP_THE_BUDGET]
    report = doctor(*prefix, env=VirtualPmu(tmp_path / "pmu").env, status=1)
    assert report["backends"] == ["software"]
    assert "other recordings hold too much" in report["locked-memory"]["detail"]
    assert report["locked-memory"]["remedy"].startswith("wait for them to end")
