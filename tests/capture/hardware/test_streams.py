"""The bytes that the PMU writes are the bytes in the session."""

import errno
import json
import os
import re
import shutil
import signal
import subprocess

import pytest

import ptcap
from tests.capture.hardware.rig import (
    CPU,
    Rig,
    both_backends,
    kinds,
    packets,
    segments,
    steps,
    streams,
    two_cpus,
)
from tests.capture.host.mocks import PTRACE, denying
from tests.support import build, ptcap_command, tool, unprivileged, wait_until

TRACE = packets(150_001)


@pytest.mark.parametrize(
    ("backend", "ending", "status", "returncode"),
    [
        *(("perf", status, status, status) for status in (0, 7, 129, 255)),  # as perf's own are
        *((backend, "crash", 139, -signal.SIGSEGV) for backend in ("perf", "direct")),
    ],
)
def test_every_byte_comes_through_a_small_ring(rig, ending, status, returncode):
    pmu = rig.feed(TRACE)
    target = steps("until", pmu.fed(CPU), "end", ending)
    session = rig.record("--buffer-size", "16K", target=target, status=status)

    assert (rig.output / f"trace/cpu{CPU}.pt").read_bytes() == TRACE
    assert [stream.cpu for stream in session.streams] == [CPU]
    assert (session.backend, session.returncode) == (rig.backend, returncode)
    assert (session.complete, session.problems) == (True, [])
    assert {entry.size for entry in pmu.log("aux")} == {16384}
    assert len(ptcap.reader.extract_pt_auxtraces(rig.output / "perf.data")) > 9


@both_backends
def test_an_unprivileged_user_gets_larger_buffers_than_perf_gives(rig):
    rig.prefix = [tool("prlimit"), "--memlock=65536:8388608", *unprivileged()]
    pmu = rig.feed(TRACE)
    session = rig.record(target=pmu.until_fed(CPU, then="ulimit -l"))
    assert streams(session) == {CPU: TRACE}
    assert session.complete
    assert rig.last.stdout == "64\n"
    sizes = {entry.cpu: entry.size for entry in pmu.log("aux")}
    assert sizes[CPU] > 128 << 10
    if rig.backend == "direct":
        assert sizes.pop(CPU) >= 4 << 20
        assert set(sizes.values()) <= {128 << 10}


@both_backends
def test_buffers_shrink_until_the_kernel_takes_them(rig):
    """Root in a user namespace may lock little, whatever its mock files say."""
    if subprocess.run([tool("unshare"), "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not allowed")
    (rig.directory / "plenty").write_text("6000\n")
    lie = f'mount --bind "{rig.directory}/plenty" /proc/sys/kernel/perf_event_mlock_kb && exec "$@"'
    limit = [tool("prlimit"), "--memlock=4194304"]
    rig.prefix = [*limit, "unshare", "-Urm", "sh", "-c", lie, "sh"]
    pmu = rig.feed(TRACE)
    assert streams(rig.record()) == {CPU: TRACE}
    assert sum(entry.cpu == 0 and not entry.errno for entry in pmu.log("open")) > 1


@both_backends
def test_a_buffer_that_cannot_be_locked_is_refused(rig):
    rig.prefix = [tool("prlimit"), "--memlock=65536", *unprivileged()]
    message = rig.refusal("--buffer-size", "512M")
    assert "locked memory" in message
    assert "ask for less with --buffer-size" in message


@both_backends
def test_each_cpu_has_its_own_stream(rig):
    first, second = two_cpus()
    traces = {first: packets(70_003, 1), second: packets(50_005, 2)}
    pmu = rig.feed(traces)
    target = steps("until", pmu.fed(second), "pin", first, "in", "thread", "until", pmu.fed(first))
    session = rig.record("--buffer-size", "16K", target=target)
    assert streams(session) == traces
    assert session.problems == []
    ran = {switch.tid for switches in session.switches.values() for switch in switches}
    assert len(session.threads) >= 2
    assert {t.tid for t in session.threads if t.pid == session.target.pid} <= ran


def test_threads_cannot_be_told_apart_without_the_kernels_clock(rig):
    rig.feed(packets(3000), no_tsc=True)
    session = rig.record(target=steps("in", "process"))
    assert (session.clock, kinds(session)) == (None, {"mixed-threads"})


@both_backends
def test_a_loss_is_reported_and_recording_goes_on(rig):
    pmu, later = rig.feed(TRACE, lossy=True), packets(999, 1)
    target = steps("until", pmu.fed(CPU), "ask", "", *rig.appending(later))
    with rig.start("--cpu", CPU, "--buffer-size", "16K", "--", *target) as running:
        running.stdout.readline()
        wait_until(lambda: pmu.log("restart"))
        _, said = running.communicate(b"\n")
    session = ptcap.load(rig.output)
    before, after = segments(session.streams[0])
    assert TRACE.startswith(before)
    assert after == later
    assert (session.complete, kinds(session)) == (False, {"truncated"})
    assert b"truncated" in said
    ptcap_command("verify", rig.output, status=1)


def test_perf_reads_the_direct_backends_file_as_its_own(rig):
    rig.feed(TRACE, caps={"event_trace": 1})
    session, path = rig.record("--buffer-size", "16K"), rig.output / "perf.data"
    dump = subprocess.run(
        [tool("perf"), "report", "-D", "--header", "-i", path], capture_output=True, text=True
    )
    assert (dump.returncode, dump.stderr) == (0, "")
    chunks = re.findall(r"RECORD_AUXTRACE size: (\w+) +offset: (\w+) .* cpu: (\d+)", dump.stdout)
    assert [(int(size, 16), int(offset, 0), int(cpu)) for size, offset, cpu in chunks] == [
        (chunk.size, chunk.offset, CPU) for chunk in ptcap.reader.extract_pt_auxtraces(path)
    ]
    for line in ("Per-cpu maps +1", "TSC:CTC numerator +100", "Have sched_switch +2"):
        assert re.search(line, dump.stdout)
    assert f"Time Muliplier      {session.clock.mult}" in dump.stdout
    assert re.search(r"PERF_RECORD_MMAP2 .*/libc\.so", dump.stdout)
    assert re.search("Cap Event Trace +1", dump.stdout)
    assert "contains AUX area data" in dump.stdout
    assert "PERF_RECORD_ITRACE_START" in dump.stdout


def test_the_backends_give_the_same_session(tmp_path):
    found = []
    for backend in ("perf", "direct"):
        (tmp_path / backend).mkdir()
        rig = Rig(tmp_path / backend, backend)
        rig.feed(TRACE)
        session = rig.record("--buffer-size", "8K")
        files = [(m.filename, m.len, m.pgoff, m.prot, m.build_id) for m in session.mappings]
        config = session.config._replace(tsc_ctc_numerator=0, tsc_ctc_denominator=0)
        found.append((streams(session), sorted(files, key=str), config))
    assert found[0] == found[1]


@both_backends
def test_the_library_returns_what_the_command_does(rig):
    rig.feed(TRACE)
    by_command = rig.record()
    files = sorted((m.filename, m.len, m.pgoff) for m in by_command.mappings)
    pmu = rig.feed(TRACE)
    printed = rig.python(f"""
        import json
        session = ptcap.run({steps("until", pmu.fed(CPU))}, cpu=CPU, backend=BACKEND)
        data = {{stream.cpu: stream.data.hex() for stream in session.streams}}
        print(json.dumps([data, sorted((m.filename, m.len, m.pgoff) for m in session.mappings)]))
    """)
    assert json.loads(printed) == [{str(CPU): TRACE.hex()}, [list(file) for file in files]]


@both_backends
def test_the_target_sees_no_sign_of_the_recording(rig):
    look = "ls /proc/self/fd; env; exec grep -E '^(Tracer|Sig[BI]|Cpus_all)' /proc/self/status"
    rig.record(target=["sh", "-c", look])
    plain = subprocess.check_output(
        [tool("taskset"), "-c", str(CPU), "sh", "-c", look], text=True, env=os.environ
    )
    assert rig.last.stdout == plain


@both_backends
def test_awkward_and_short_lived_files_are_saved(rig):
    program = shutil.copy(steps()[0], rig.directory / "tö, $(x)")
    library = build("hardware/library.c", "-shared", "-fPIC")
    copy = shutil.copy(library, rig.directory / "gone.so")
    # The generated code is only a way to learn that ptcap has seen the mapping before it.
    target = [program, *steps("load", copy, "generate", 1, "traced", "is", "delete", copy)[1:]]
    images = {mapping.filename: mapping.image for mapping in rig.record(target=target).mappings}
    assert images[str(program)].read_bytes() == program.read_bytes()
    assert images[str(copy)].read_bytes() == library.read_bytes()


@both_backends
def test_without_ptrace_the_target_is_held_before_its_exec(rig):
    rig.prefix = denying(PTRACE)
    pmu = rig.feed(TRACE)
    session = rig.record(target=steps("until", pmu.fed(CPU), "end", 7), status=7)
    assert streams(session) == {CPU: TRACE}
    assert steps()[0] in {mapping.filename for mapping in session.mappings if mapping.image}
    assert kinds(session) == ({"launcher"} if rig.backend == "perf" else set())
    shutil.rmtree(rig.output)
    assert "seccomp filter blocks ptrace" in rig.refusal("--trigger", "reached")
    assert "no such file" in rig.run("--", "./absent", status=127).stderr


@both_backends
def test_an_empty_trace_is_an_error_with_its_likely_causes(rig):
    rig.feed(b"")
    done = rig.run("--filter", "never_reached", "--", *steps(), status=125)
    assert "the CPU wrote no trace" in done.stderr
    assert "never ran the filtered code" in done.stderr
    assert not rig.output.exists()


@pytest.mark.parametrize(
    ("backend", "code"), [("auto", errno.EBUSY), ("perf", errno.EACCES), ("direct", errno.EPERM)]
)
def test_a_pmu_that_will_not_open_gives_doctors_diagnosis(rig, code):
    pmu = rig.feed(open_errno=code)
    report = json.loads(ptcap_command("doctor", "--json", env=pmu.env, status=1).stdout)
    (failed,) = [check for check in report["checks"] if check["name"] == "access"]
    message = rig.refusal()
    assert all(
        text in message for text in (failed["detail"], failed["remedy"], "--backend software")
    )


@pytest.mark.parametrize("backend", ["auto"])
def test_auto_takes_perf_where_there_is_one(rig, monkeypatch):
    tool("perf")
    assert rig.record(target=steps()).backend == "perf"
    monkeypatch.setenv("PATH", os.devnull)
    assert rig.record(target=steps()).backend == "direct"
