"""What /proc and /sys say about this machine and this process."""

from __future__ import annotations

import os

from ptcap.capture.target.procfs import parse_fields

ROOT = "/"

CAP_IPC_LOCK, CAP_SYS_PTRACE, CAP_SYS_ADMIN, CAP_PERFMON = 14, 19, 21, 38


def read(path: str, limit: int = 16384) -> str:
    """The start of a small file under the root, or nothing if it cannot be read."""
    try:
        with open(os.path.join(ROOT, path), "rb", buffering=0) as file:
            return file.read(limit).decode(errors="replace").strip()
    except OSError:
        return ""


def sysfs(path: str) -> str:
    """A path in sysfs, which $SYSFS_PATH moves, as it does for perf."""
    return os.path.join(os.environ.get("SYSFS_PATH") or os.path.join(ROOT, "sys"), path)


def pmu_directory(name: str = "intel_pt") -> str:
    return sysfs(f"bus/event_source/devices/{name}")


def has_pmu() -> bool:
    return os.path.isdir(pmu_directory())


def setting(name: str) -> int | None:
    """A number under /proc/sys/kernel, or None if this kernel has no such setting."""
    text = read(f"proc/sys/kernel/{name}")
    return int(text) if text else None


def cpu() -> dict[str, str]:
    """The first processor's entry in /proc/cpuinfo."""
    return parse_fields(read("proc/cpuinfo").partition("\n\n")[0])


def status(pid: int | str = "self") -> dict[str, str]:
    """The fields of /proc/PID/status; none if the process is gone."""
    return parse_fields(read(f"proc/{pid}/status", -1))


def online_cpus() -> list[int]:
    return cpu_list(read(sysfs("devices/system/cpu/online"))) or list(range(os.cpu_count() or 1))


def cpu_list(text: str) -> list[int]:
    """The CPUs in a list such as `0-3,8`."""
    spans = [span.split("-") for span in text.split(",") if span]
    return [number for span in spans for number in range(int(span[0]), int(span[-1]) + 1)]


def has_capability(*numbers: int) -> bool:
    """Whether this process holds any of these capabilities over the whole machine."""
    held = int(status().get("CapEff", "0"), 16)
    own_users = read("proc/self/uid_map").split() not in ([], ["0", "0", "4294967295"])
    return not own_users and any(held >> number & 1 for number in numbers)


def in_container() -> bool:
    markers = (".dockerenv", "run/.containerenv", "run/systemd/container")
    return "KUBERNETES_SERVICE_HOST" in os.environ or any(
        os.path.exists(os.path.join(ROOT, marker)) for marker in markers
    )
