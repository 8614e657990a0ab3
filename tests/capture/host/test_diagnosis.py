"""Each reason for which a machine cannot record, on files that describe such a machine."""

import errno
import os
import resource
import subprocess

import pytest

from ptcap import UnavailableError
from ptcap.capture.host import choose_backend, diagnosis, explain_ptrace_denial, locked_memory
from ptcap.capture.target import ptrace
from tests.capture.host.mocks import mock_machine

PMUS = {"sys/bus/event_source/devices/software/type": "1"}
PARANOID, YAMA = "proc/sys/kernel/perf_event_paranoid", "proc/sys/kernel/yama/ptrace_scope"


def cpuinfo(vendor, flags):
    entry = f"vendor_id\t: {vendor}\nmodel name\t: Some CPU\nflags\t\t: fpu {flags}\n"
    return {"proc/cpuinfo": f"processor\t: 0\n{entry}\nprocessor\t: 1\n{entry}"}


@pytest.fixture
def machine(monkeypatch, tmp_path):
    return lambda files: mock_machine(monkeypatch, tmp_path, files)


@pytest.mark.parametrize(
    ("files", "cause", "fix"),
    [
        (cpuinfo("AuthenticAMD", "hypervisor"), "not an Intel CPU (AMD)", "Intel machine"),
        (cpuinfo("GenuineIntel", "sse"), "(Some CPU) has no Intel PT", "Broadwell"),
        (cpuinfo("GenuineIntel", "hypervisor"), "virtual machine hides", "bare-metal"),
        (
            cpuinfo("GenuineIntel", "hypervisor")
            | {"proc/sys/kernel/osrelease": "5.15.1-microsoft-standard-WSL2"},
            "WSL hides",
            "boot Linux",
        ),
        (cpuinfo("GenuineIntel", "intel_pt") | PMUS, "kernel has no intel_pt PMU", "dmesg"),
        (cpuinfo("GenuineIntel", "intel_pt"), "lists no PMUs", "mount sysfs"),
    ],
)
def test_without_a_pmu_auto_takes_software_and_hardware_is_refused(machine, files, cause, fix):
    machine(files)
    name, reason = choose_backend("auto")
    assert name == "software"
    assert cause in reason
    for backend in ("perf", "direct"):
        with pytest.raises(UnavailableError) as caught:
            choose_backend(backend)
        assert caught.value.problem == reason
        assert fix in caught.value.remedy
        assert 'backend="software"' in caught.value.remedy


def test_naming_a_perf_asks_for_the_perf_backend(machine):
    machine(cpuinfo("AuthenticAMD", ""))
    with pytest.raises(UnavailableError, match="not an Intel CPU"):
        choose_backend("auto", perf="/usr/bin/perf")


@pytest.mark.parametrize(
    ("level", "kernel", "cause", "fix"),
    [
        (3, False, "is 3, which denies perf events", "perf_event_paranoid=2"),
        (4, False, "is 4, which denies perf events", "perf_event_paranoid=2"),
        (3, True, "is 3", "perf_event_paranoid=1"),
        (2, True, "is 2, which denies tracing the kernel", "perf_event_paranoid=1"),
        (2, False, "though perf_event_paranoid allows it", "SELinux"),
    ],
)
def test_paranoid_levels(machine, level, kernel, cause, fix):
    machine({PARANOID: level})
    error = diagnosis.explain_open_failure(errno.EACCES, kernel=kernel)
    assert cause in error.problem
    assert fix in error.remedy


def test_debians_level_3_wants_more_than_cap_perfmon(machine, monkeypatch):
    machine({PARANOID: 3, ".dockerenv": "", "proc/self/status": f"CapEff:\t{1 << 38:x}"})
    assert "even with CAP_PERFMON" in diagnosis.explain_open_failure(errno.EACCES).problem
    monkeypatch.setattr(diagnosis, "_filtered_perf_event_open", lambda: True)
    assert "perf_event_paranoid=2" in diagnosis.explain_open_failure(errno.EPERM).remedy


def test_a_setting_is_changed_on_the_host_of_a_container(machine):
    machine({PARANOID: 3, ".dockerenv": ""})
    assert diagnosis.explain_open_failure(errno.EACCES).remedy.endswith("container's host")


def test_root_in_a_user_namespace_is_not_root(machine):
    status = "CapEff:\t000001ffffffffff"
    machine({PARANOID: 3, "proc/self/status": status, "proc/self/uid_map": "0 1000 1"})
    assert "perf_event_paranoid is 3" in diagnosis.explain_open_failure(errno.EACCES).problem


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (errno.EBUSY, "Intel PT is busy"),
        (errno.ENOSYS, "has no perf_event_open"),
        (errno.EMFILE, "descriptors"),
        (errno.EINVAL, "refused the Intel PT event (Invalid argument)"),
    ],
)
def test_other_failures_to_open(machine, code, cause):
    machine({})
    assert cause in diagnosis.explain_open_failure(code).problem


@pytest.mark.parametrize(
    ("scope", "pid", "cause", "fix"),
    [
        (1, 7, "only its own children", "ptrace_scope=0"),
        (2, 7, "trace nothing", "ptrace_scope=0"),
        (2, None, "trace nothing", "ptrace_scope=1"),
        (3, None, "turned ptrace off", "reboot"),
        (1, None, "kernel denied ptrace", "SELinux"),
    ],
)
def test_yama(machine, monkeypatch, scope, pid, cause, fix):
    machine({YAMA: scope, "proc/7/status": f"Uid:\t{os.getuid()}\nTracerPid:\t0"})
    monkeypatch.setattr("os.readlink", str)  # the real process 7 is not the one described
    error = explain_ptrace_denial(pid)
    assert cause in error.problem
    assert fix in error.remedy


def test_another_users_process(machine):
    machine({YAMA: 1, "proc/7/status": "Uid:\t4321\t4321\t4321\t4321\nTracerPid:\t0"})
    for error in explain_ptrace_denial(7), diagnosis.explain_open_failure(errno.EACCES, pid=7):
        assert str(error) == "process 7 belongs to another user (uid 4321); use sudo"


def test_a_process_that_is_traced_or_gone():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        ptrace.seize(child.pid, 0)
        assert f"(process {os.getpid()})" in explain_ptrace_denial(child.pid).problem
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert "has exited" in explain_ptrace_denial(child.pid).problem
    assert "there is no process" in explain_ptrace_denial(child.pid).problem


def test_the_locked_memory_budget(machine, monkeypatch):
    limits = {"proc/sys/kernel/perf_event_mlock_kb": 516, "sys/devices/system/cpu/online": "0-2,5"}
    monkeypatch.setattr(resource, "getrlimit", lambda _: (4096, 65536))
    machine(limits | {PARANOID: 2})
    assert locked_memory.budget() == 4 * 516 * 1024 + 65536
    assert "ulimit -l 8192" in locked_memory.explain_refusal(8 << 20).remedy
    assert "other recordings" in locked_memory.explain_refusal(1 << 20).problem
    machine(limits | {PARANOID: 2, ".dockerenv": ""})
    assert "--ulimit memlock" in locked_memory.explain_refusal(8 << 20).remedy
    machine(limits | {PARANOID: -1})
    assert locked_memory.budget() is None
