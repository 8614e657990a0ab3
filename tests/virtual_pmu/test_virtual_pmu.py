"""The rig itself, judged by the real perf."""

import errno
import os
import re
import subprocess
import sys

from tests.support import ROOT, tool
from tests.virtual_pmu import VirtualPmu

TRACE = (b"\x02\x82" * 8 + b"\x02\x23" + b"\x06" * 1001) * 100


def test_perf_records_every_byte_through_a_small_ring(tmp_path):
    pmu = VirtualPmu(tmp_path / "pmu", TRACE)
    record = [tool("perf"), "record", "--no-bpf-event", "-B", "-N", "-e", "intel_pt//u"]
    command = [
        *record,
        "--per-thread",
        "-m,16K",
        "-o",
        "perf.data",
        "--",
        *pmu.until_fed(-1, then="env"),
    ]
    done = subprocess.run(command, env=pmu.env, cwd=tmp_path, capture_output=True, check=True)
    dump = subprocess.check_output(
        [tool("perf"), "report", "-D", "-i", "perf.data"], cwd=tmp_path, text=True
    )

    sizes = re.findall(r"PERF_RECORD_AUX offset: \w+ size: (\w+)", dump)
    assert sum(int(size, 16) for size in sizes) == len(TRACE)
    assert dump.count("PERF_RECORD_AUXTRACE size") > 6
    assert [(entry.fed, entry.dropped) for entry in pmu.log("done")] == [(len(TRACE), 0)]
    assert not re.search(rb"VPMU_|SYSFS_PATH|LD_PRELOAD=.*virtual_pmu", done.stdout)


def test_the_command_line_makes_opening_fail(tmp_path):
    rig = [sys.executable, "-m", "tests.virtual_pmu", "--trace", os.devnull, "--open-errno=EBUSY"]
    record = [tool("perf"), "record", "-o", tmp_path / "perf.data", "-e", "intel_pt//u", "true"]
    done = subprocess.run([*rig, "--", *record], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 255
    assert os.strerror(errno.EBUSY) in done.stderr
