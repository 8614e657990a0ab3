"""Turns a refusal by the kernel into its cause and its smallest fix."""

from __future__ import annotations

import errno
import os

from ptcap.capture.host import machine
from ptcap.errors import UnavailableError
from ptcap.text import printable

SYS_PTRACE, PTRACE_SEIZE = 101, 0x4206
_OTHER_MAKERS = {"AuthenticAMD": "AMD", "HygonGenuine": "Hygon", "CentaurHauls": "Zhaoxin or VIA"}


def explain_missing_pmu() -> UnavailableError:
    """Why sysfs has no intel_pt PMU."""
    cpu = machine.cpu()
    vendor, flags = cpu.get("vendor_id", ""), cpu.get("flags", "").split()
    if vendor != "GenuineIntel":
        maker = _OTHER_MAKERS.get(vendor, vendor or os.uname().machine)
        return UnavailableError(
            f"this is not an Intel CPU ({maker}), so it has no Intel PT",
            remedy="record on an Intel machine, Broadwell or later",
        )
    if "intel_pt" in flags:
        if not os.path.isdir(machine.pmu_directory("software")):
            return UnavailableError(
                f"the CPU has Intel PT, but {machine.pmu_directory('')} lists no PMUs",
                remedy="mount sysfs there, or boot a kernel with CONFIG_PERF_EVENTS",
            )
        return UnavailableError(
            "the CPU has Intel PT, but the kernel has no intel_pt PMU",
            remedy="boot a kernel with CONFIG_CPU_SUP_INTEL; if `dmesg | grep PT` says that PT "
            "was enabled at boot, turn off processor trace in the firmware's debug settings",
        )
    if "microsoft" in machine.read("proc/sys/kernel/osrelease").lower():
        return UnavailableError(
            "WSL hides Intel PT from Linux", remedy="boot Linux directly on this machine"
        )
    if "hypervisor" in flags:
        return UnavailableError(
            "this virtual machine hides Intel PT",
            remedy="record on the host or on a bare-metal instance; under Hyper-V, "
            "Set-VMProcessor -Perfmon ipt,pmu passes it through",
        )
    return UnavailableError(
        f"this Intel CPU ({cpu.get('model name', 'unknown model')}) has no Intel PT",
        remedy="record on a Broadwell, Goldmont or later CPU",
    )


def explain_open_failure(code: int, *, kernel: bool = False, pid: int = 0) -> UnavailableError:
    """Why perf_event_open failed with errno `code` for a PT event on process `pid`."""
    reason = os.strerror(code)
    if code == errno.EBUSY:
        return UnavailableError(
            "Intel PT is busy: another recording has it, or something is using last-branch "
            "records, which exclude it",
            remedy="end the other perf, ptcap, gdb `record btrace` or profiler",
        )
    if code in (errno.EMFILE, errno.ENFILE):
        return UnavailableError(
            "recording needs descriptors for each thread on each CPU, and there are too few",
            remedy="raise the hard limit (`ulimit -Hn`, or nofile in limits.conf)",
        )
    if code not in (errno.EACCES, errno.EPERM, errno.ENOSYS):
        return UnavailableError(
            f"the kernel refused the Intel PT event ({reason})",
            remedy="try without --pt, and see `ptcap doctor` for what this CPU supports",
        )
    paranoid, highest = machine.setting("perf_event_paranoid") or 0, 1 if kernel else 2
    if _filtered_perf_event_open():
        blocked = _explain_filter("perf_event_open", "PERFMON")
        if paranoid > 2 and not machine.has_capability(machine.CAP_SYS_ADMIN):
            blocked.remedy = f"{blocked.remedy}; and {_lower_paranoid(highest)}"
        return blocked
    if code == errno.ENOSYS:
        return UnavailableError(
            "this kernel has no perf_event_open", remedy="boot a kernel with CONFIG_PERF_EVENTS"
        )
    # Levels above 2 come from a patch of Debian's, which takes no CAP_PERFMON for an answer.
    enough = [machine.CAP_SYS_ADMIN, *([machine.CAP_PERFMON] if paranoid <= 2 else [])]
    if paranoid > highest and not machine.has_capability(*enough):
        forbidden = "tracing the kernel" if paranoid == 2 else "perf events"
        despite = ", even with CAP_PERFMON" * machine.has_capability(machine.CAP_PERFMON)
        return UnavailableError(
            f"kernel.perf_event_paranoid is {paranoid}, which denies {forbidden} to this user"
            + despite,
            remedy=_lower_paranoid(highest),
        )
    if pid and (denial := _explain_owner(pid)):
        return denial
    return UnavailableError(
        f"the kernel denied the Intel PT event ({reason}), though perf_event_paranoid allows it",
        remedy="look for an SELinux, AppArmor or lockdown denial in `dmesg` or the audit log",
    )


def explain_ptrace_denial(pid: int | None) -> UnavailableError:
    """Why PTRACE_SEIZE failed on process `pid`, or, for None, on a child of our own."""
    if _errno_of(SYS_PTRACE, PTRACE_SEIZE, -1, 0, 0) != errno.ESRCH:
        return _explain_filter("ptrace", "SYS_PTRACE")
    status = machine.status(pid or "self")
    if not status:
        return UnavailableError(f"there is no process {pid}", remedy="check the number with ps")
    subject = f"process {pid}" if pid else "ptcap, and so its target,"
    if status.get("State", "").startswith("Z"):
        return UnavailableError(f"{subject} has exited", remedy="record it while it runs")
    if status.get("Kthread") == "1":
        return UnavailableError(f"{subject} is a kernel thread", remedy="name a user process")
    if tracer := int(status.get("TracerPid", 0)):
        name = printable(machine.status(tracer).get("Name", "a tracer"))
        return UnavailableError(
            f"{subject} is already traced by {name} (process {tracer})",
            remedy="detach that first: a process can have only one tracer",
        )
    if pid and (denial := _explain_owner(pid)):
        return denial
    return explain_yama(own_child=pid is None) or UnavailableError(
        f"the kernel denied ptrace{f' on process {pid}' if pid else ''}",
        remedy="look for an SELinux or AppArmor denial in `dmesg` or the audit log",
    )


def explain_yama(*, own_child: bool) -> UnavailableError | None:
    """What Yama forbids this user to trace, if anything."""
    scope = machine.setting("yama/ptrace_scope") or 0
    if scope == 3:
        return UnavailableError(
            "Yama has turned ptrace off (kernel.yama.ptrace_scope is 3)",
            remedy="lower the setting in /etc/sysctl.d and reboot",
        )
    highest = 1 if own_child else 0
    if scope <= highest or machine.has_capability(machine.CAP_SYS_PTRACE):
        return None
    allowed = "only its own children" if scope == 1 else "nothing"
    return UnavailableError(
        f"Yama lets this user trace {allowed} (kernel.yama.ptrace_scope is {scope})",
        remedy=f"use sudo, or sudo sysctl kernel.yama.ptrace_scope={highest}",
    )


def _lower_paranoid(level: int) -> str:
    where = " on the container's host" * machine.in_container()
    return f"sudo sysctl kernel.perf_event_paranoid={level}{where}"


def _explain_owner(pid: int) -> UnavailableError | None:
    status = machine.status(pid)
    if not status or machine.has_capability(machine.CAP_SYS_PTRACE):
        return None
    remedy = "use sudo"
    if machine.in_container() and not os.geteuid():
        remedy = "start the container with --cap-add SYS_PTRACE"
    if others := {int(user) for user in status["Uid"].split()} - {os.getuid()}:
        return UnavailableError(
            f"process {pid} belongs to another user (uid {min(others)})", remedy=remedy
        )
    try:
        os.readlink(f"/proc/{pid}/exe")
    except PermissionError:
        return UnavailableError(
            f"process {pid} is privileged, or has made itself undumpable", remedy=remedy
        )
    except OSError:
        pass
    return None


def _explain_filter(call: str, capability: str) -> UnavailableError:
    if machine.in_container():
        return UnavailableError(
            f"the container's seccomp filter blocks {call}",
            remedy=f"start the container with --cap-add {capability}, "
            f"or with a seccomp profile that allows {call}",
        )
    return UnavailableError(
        f"a seccomp filter blocks {call}",
        remedy=f"allow {call} in the sandbox (for systemd, SystemCallFilter=@debug)",
    )


def _filtered_perf_event_open() -> bool:
    from ptcap.capture.host.perf_event import SYS_PERF_EVENT_OPEN

    # The kernel checks for unknown flags before it checks any permission.
    reached = _errno_of(SYS_PERF_EVENT_OPEN, 0, 0, -1, -1, -1) == errno.EINVAL
    return not reached and machine.status().get("Seccomp", "0") != "0"


def _errno_of(number: int, *arguments: int) -> int | None:
    from ptcap.capture.host.perf_event import call

    try:
        call(number, *arguments)
    except OSError as error:
        return error.errno
    return None
