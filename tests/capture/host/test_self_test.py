"""`ptcap doctor --self-test` passes on the right trace, and on no other."""

import json
import os
import struct
import subprocess
import tempfile

import pytest

from ptcap.cli._self_test import ROUNDS, expected_flow, program, self_test
from tests.judges import perf
from tests.support import PTCAP, ptcap_command, tool, unprivileged
from tests.virtual_pmu import VirtualPmu

ENTRY, FUNCTION, AFTER_GETPID = 0x400078, 0x40009D, 0x400091


def trace(*, rounds=ROUNDS, wrong_round=None, tail=b""):
    """What the CPU writes for the program, with return compression."""

    def enable(address):
        return b"\x99\x01\x71" + address.to_bytes(6, "little")

    packets = [b"\x02\x82" * 8 + b"\x02\x23", enable(ENTRY)]
    for counter in range(rounds, 0, -1):
        even = (counter % 2 == 0) != (counter == wrong_round)
        packets.append(struct.pack("<BH", 0x2D, FUNCTION & 0xFFFF))
        packets.append(bytes([0b10100 | even << 3 | (counter > 1) << 1]))  # jz, ret, jnz
    return b"".join([*packets, b"\x01", enable(AFTER_GETPID), b"\x01", tail])


def results(env, status, prefix=()):
    command = [*prefix, *PTCAP, "doctor", "--self-test", "--json"]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return {test["name"]: test["ok"] for test in json.loads(done.stdout)["self_test"]}


@pytest.fixture
def reachable():
    """A directory that any user can reach."""
    tool("perf")
    with tempfile.TemporaryDirectory() as directory:
        os.chmod(directory, 0o755)
        yield directory


def test_the_software_backend_passes_with_no_compiler_or_perf(tmp_path):
    env = {**os.environ, "PATH": str(tmp_path), "SYSFS_PATH": str(tmp_path)}
    last = ptcap_command("doctor", "--self-test", env=env).stdout.splitlines()[-1]
    assert last.split()[:4] == ["ok", "software", "all", f"{len(expected_flow()):,}"]


def test_the_hardware_backends_pass_on_the_right_trace(reachable):
    env = VirtualPmu(reachable, trace()).env
    assert results(env, 0) == {"perf": True, "direct": True, "software": True}


def test_one_wrong_branch_fails(reachable):
    env = VirtualPmu(reachable, trace(wrong_round=7)).env
    assert results(env, 1, unprivileged()) == {"perf": False, "direct": False, "software": True}


@pytest.mark.parametrize(
    ("fed", "fault"),
    [
        (trace(rounds=ROUNDS - 2), "was decoded at 0x40008a, but it ran at 0x400084"),
        (trace()[:-10], "the trace ends before"),
        (trace(tail=trace(rounds=1)), "but the program had ended"),
        (trace()[:1007] + b"\x02\xf3" + trace()[1007:], "at instruction"),
        (b"", "wrote no trace"),
    ],
    ids=["short-loop", "cut", "too-long", "overflow", "empty"],
)
def test_each_kind_of_fault_is_named(tmp_path, monkeypatch, fed, fault):
    for name, value in VirtualPmu(tmp_path / "pmu", fed).variables.items():
        monkeypatch.setenv(name, value)
    check = self_test("direct", None)
    assert not check.ok
    assert fault in check.detail


@pytest.mark.parametrize(
    "options", [[], ["--per-thread"], ["--last", "32K"], ["--filter", "./program"]]
)
def test_perf_decodes_the_same_flow_from_the_direct_backends_file(tmp_path, options):
    (tmp_path / "program").write_bytes(program())
    (tmp_path / "program").chmod(0o755)
    env = VirtualPmu(tmp_path / "pmu", trace()).env
    recording = ["--backend", "direct", "--pt", "tsc=0", *options, "-o", "out"]
    ptcap_command("run", *recording, "./program", env=env, cwd=tmp_path, status=42)
    (flow,) = perf.instructions(tmp_path / "out/perf.data").values()
    assert list(flow) == expected_flow()
