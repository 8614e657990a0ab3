"""Whatever fails in the supervisor, the target is let go or ended, and the trace so far is kept."""

import os
import resource
import signal
import subprocess

import psutil
import pytest

import ptcap
from tests.capture.hardware.rig import CPU, kinds, process, steps
from tests.support import PROGRAMS, PTCAP, is_alive, ptcap_command, wait_until

every_backend = pytest.mark.parametrize("backend", ["software", "perf", "direct"])
WORK = "i=0; while [ $((i+=1)) -lt 9000 ]; do :; done; /bin/true; exit 7"
SPREAD = [*range(2, 300, 73)]
POINTS = [
    *SPREAD,
    *(pytest.param(n, marks=pytest.mark.soak) for n in range(300) if n not in SPREAD),
]


def inject(rig, at, **more):
    """Returns the file that appears as the fault strikes."""
    log = rig.directory / "fault"
    faults = {"PYTHONPATH": str(PROGRAMS / "faults"), "FAULT_AT": str(at), "FAULT_LOG": str(log)}
    rig.pmu.variables |= faults | more
    return log


def kept_session(rig, said):
    """The session, or the one that ptcap's advice recovers."""
    if rig.output.exists():
        return ptcap.load(rig.output)
    (folder,) = rig.directory.glob("ptcap-unfinished-*")
    assert f"`ptcap extract {folder}`" in said
    return ptcap.extract(folder)


@every_backend
@pytest.mark.parametrize("point", POINTS)
def test_a_failure_at_any_point(rig, point):
    struck = inject(rig, point)
    with rig.start("--cpu", CPU, "--", "sh", "-c", WORK) as running:
        said = running.communicate()[1].decode()
    wait_until(lambda: not rig.processes())
    assert "Traceback" not in said
    assert running.returncode in (7, 125, 128 + signal.SIGKILL), said
    if "out of memory" in said:
        assert struck.exists()
    else:  # it came after the last word, or there was another way
        assert (running.returncode, ptcap.load(rig.output).complete) == (7, True), said
    if "before any trace came" not in said:
        assert kept_session(rig, said).streams


def test_a_failure_between_the_features_of_perf_data_and_its_header(rig):
    inject(rig, "PerfDataWriter._header")
    assert kinds(rig.record()) == {"unfinished"}


@every_backend
def test_a_failure_while_following_lets_the_target_finish(rig):
    inject(rig, "Supervision._obey")
    target = steps("ask", "?", "say", "done", "end", 7)
    with rig.start("--cpu", CPU, "--last", "64K", "--", *target) as running:
        running.stdout.readline()
        wait_until(lambda: rig.backend == "software" or rig.pmu.fed(CPU).exists())
        running.send_signal(signal.SIGUSR2)
        wait_until(rig.output.exists)
        assert running.communicate(b"\n")[0] == b"done\n"
    session = ptcap.load(rig.output)
    assert (running.returncode, session.returncode, kinds(session)) == (7, 7, {"unfinished"})


@every_backend
def test_a_process_that_was_attached_to_runs_on(rig):
    inject(rig, "build_session")
    with process(steps("crowd", "doze", "ask", "?", "end", 7)) as target:
        done = rig.run("--duration", "300ms", "--cpu", CPU, target.pid, verb="attach", status=1)
        assert os.sched_getaffinity(target.pid) == os.sched_getaffinity(0)
    assert kept_session(rig, done.stderr).target.pid == target.pid


@pytest.mark.parametrize(("backend", "whom"), [("software", "ptcap"), ("direct", "supervisor")])
def test_sigterm_ends_a_supervisor_that_is_stuck(rig, whom):
    struck = inject(rig, "Supervision._listen", FAULT_BLOCKS="1")
    with rig.start("--cpu", CPU, "--", *steps("until", "/nonexistent")) as running:
        wait_until(struck.exists)
        family = psutil.Process(running.pid).children(True)
        (target,) = [member for member in family if member.name() == "steps"]
        os.kill(running.pid if whom == "ptcap" else target.ppid(), signal.SIGTERM)
        running.wait()
        assert b"did not answer" in running.stderr.read()
    assert not target.is_running()


def test_a_recorder_and_a_region_outlive_a_failure(rig):
    rig.backend = "software"
    inject(rig, "living")
    code = """
        with ptcap.Recorder(backend=BACKEND) as recorder:
            print([recorder.run(["true"]).problems[0].kind for _ in range(2)])
        with ptcap.trace(backend=BACKEND) as tracer:
            pass
        print(tracer.session.problems[0].kind)
    """
    assert rig.python(code) == "['unfinished', 'unfinished']\nunfinished\n"


@pytest.mark.parametrize("megabytes", [34, 54, 100])
def test_a_cap_on_memory(tmp_path, megabytes):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (megabytes << 20,) * 2)

    loop = "for i in $(seq 3); do /bin/true; done"
    command = [*PTCAP, "run", "--backend=software", "-o", tmp_path / "s", "sh", "-c", loop]
    done = subprocess.run(command, preexec_fn=cap, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    assert done.returncode == 0 or "memory" in done.stderr
    assert not list(tmp_path.glob(".*"))


def test_a_folder_that_nobody_named_is_rescued_by_the_next_recording(tmp_path):
    script = "while :; do :; done"
    command = [*PTCAP, "run", "--backend=software", "-o", tmp_path / "s", "sh", "-c", script]
    with subprocess.Popen(command) as first:
        (data,) = wait_until(lambda: list(tmp_path.glob(".ptcap-*/perf.data")))
        wait_until(lambda: data.stat().st_size > 100_000)
        ptcap.run(["true"], backend="software", output=tmp_path / "meanwhile")
        assert data.exists()
        family = psutil.Process(first.pid).children()
        first.send_signal(signal.SIGSTOP)
        for member in family:
            member.kill()
        first.kill()
    wait_until(lambda: not any(map(is_alive, family)))

    kept = tmp_path / "ptcap-unfinished-1"
    said = ptcap_command("run", "-q", "--backend=software", "-o", tmp_path / "t", "true").stderr
    assert f"`ptcap extract {kept}`" in said
    assert not list(tmp_path.glob(".*"))
    ptcap_command("extract", kept, "-o", tmp_path / "s")
    session = ptcap.load(tmp_path / "s")
    assert (session.backend, session.target.argv[0]) == ("software", "sh")
    assert kinds(session) == {"unfinished"}
    assert ptcap.decode.profile(session).instructions > 100_000


def test_only_old_leftovers_are_deleted(tmp_path, monkeypatch):
    from ptcap.reader.session import unfinished

    left, mine = tmp_path / ".ptcap-0123456789ab", tmp_path / ".ptcap-notes"
    left.mkdir(), mine.mkdir(), (tmp_path / ".ptcap-ba9876543210").symlink_to(mine)
    assert (unfinished.clear_stale(tmp_path), left.exists()) == ([], True)
    monkeypatch.setattr(unfinished, "_STALE", -1)
    assert (unfinished.clear_stale(tmp_path), left.exists(), mine.exists()) == ([], False, True)


def test_a_lean_recording_that_was_cut_off_is_recovered(tmp_path):
    script = "until find . -name '*.pt' -size +8 | grep -q .; do :; done; kill -9 $PPID; sleep 9"
    arguments = ["--backend=software", "--lean", "-o", "s", "sh", "-c", script]
    assert "ptcap extract" in ptcap_command("run", *arguments, cwd=tmp_path, status=125).stderr
    session = ptcap.extract(tmp_path / "ptcap-unfinished-1")
    assert not session.complete
    assert ptcap.decode.profile(session).instructions > 1000
