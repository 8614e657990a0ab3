"""What `perf script` makes of a perf.data. It reads the mapped files at their own paths."""

import subprocess
import tempfile
from array import array

from tests.support import tool


def instructions(perf_data, *options):
    """{tid: the address of each instruction}. Any error in the trace fails."""
    flows = {}
    for line in script(perf_data, "--itrace=i1ie", "--fields=tid,ip", *options):
        assert "error" not in line, line
        tid, address = line.split()
        if tid not in flows:
            flows[tid] = array("Q")
        flows[tid].append(int(address, 16))
    return {int(tid): flow for tid, flow in flows.items()}


def errors(perf_data, *options):
    """One line for each error that perf meets in the trace."""
    return [line.strip() for line in script(perf_data, "--itrace=e", *options) if "error" in line]


def script(perf_data, *options):
    """The lines that `perf script` prints, as they come."""
    with tempfile.TemporaryDirectory() as cache, tempfile.TemporaryFile("w+") as complaints:
        arguments = [
            tool("perf"),
            "--buildid-dir",
            cache,
            "script",
            "-f",
            "-i",
            perf_data,
            *options,
        ]
        with subprocess.Popen(
            arguments, stdout=subprocess.PIPE, stderr=complaints, text=True, errors="replace"
        ) as perf:
            yield from perf.stdout
        complaints.seek(0)
        assert not perf.returncode, complaints.read()
