"""Many short runs, on the virtual PMU."""

import os
from unittest import mock

import ptcap
from scripts.benchmarks import execute
from tests.support import tool
from tests.virtual_pmu import VirtualPmu

TARGET = ["/bin/true"]
TRACE = (b"\x02\x82" * 8 + b"\x02\x23" + b"\x06" * 4078) * 16


def run(bench):
    pmu, output = VirtualPmu(bench.scratch / "pmu", TRACE), bench.scratch / "perf.data"
    # The flags that make perf quickest: without them, it takes a second more to exit.
    perf = [tool("perf"), "record", "--no-bpf-event", "-B", "-N", "-e", "intel_pt//u", "-o", output]

    def with_perf():
        execute([*perf, "--", *TARGET])
        output.unlink()

    def recording_with(record):
        def job():
            with record(TARGET) as session:
                assert session.complete
                assert session.streams[0].data == TRACE

        return job

    with mock.patch.dict(os.environ, pmu.variables), ptcap.Recorder() as recorder:
        job, runs = recording_with(recorder.run), bench.runs * (1 if bench.quick else 5)
        bench.compare(
            "a run of `true` by a Recorder", job, "perf record", with_perf, at_most=0.1, runs=runs
        )
        job = recording_with(lambda command: ptcap.run(command, backend="direct"))
        bench.compare("the same by `ptcap.run`, direct backend", job, "perf record", with_perf)
        job = recording_with(lambda command: ptcap.run(command, backend="perf"))
        bench.compare("the same by `ptcap.run`, perf backend", job, "perf record", with_perf)
