"""ptcap.run and ptcap.Recorder, on the software backend."""

import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import ptcap
from tests.capture.software.helpers import DEFAULTS, behaviour, flows, worker
from tests.judges import single_step
from tests.support import ptcap_command

PIPE = subprocess.PIPE


def record(argv, **options):
    return ptcap.run(argv, **DEFAULTS | options)


def test_the_library_gives_what_the_command_does(tmp_path):
    argv, cpu = [worker(), "loop_200"], min(os.sched_getaffinity(0))
    env = {"PATH": os.environ["PATH"]}
    with single_step.fixed_addresses():
        ptcap_command(
            "run", "--backend=software", "--cpu", cpu, "-o", tmp_path / "s", *argv, env=env
        )
        ours, theirs = record(argv, cpu=cpu, env=env), ptcap.load(tmp_path / "s")
    assert flows(ours) == flows(theirs)
    assert [m[2:9] for m in ours.mappings] == [m[2:9] for m in theirs.mappings]


def test_streams_environment_and_directory(tmp_path):
    script = 'pwd; echo "$WORD" >&2; exec cat'
    data = os.urandom(300_000)  # more than a pipe holds
    session = record(["sh", "-c", script], input=data, stderr=PIPE, cwd=tmp_path, env={"WORD": "é"})
    assert (session.stdout, session.stderr) == (b"%b\n%b" % (bytes(tmp_path), data), "é\n".encode())
    merged = record(
        ["sh", "-c", "echo a >&2; read b"], stderr=subprocess.STDOUT, stdin=subprocess.DEVNULL
    )
    assert (merged.stdout, merged.stderr, merged.returncode) == (b"a\n", None, 1)


def test_a_timeout_kills_the_target_and_keeps_its_trace():
    with open(os.openpty()[0]) as never_ends:
        session = record(
            [worker(), "busy_until_input_ends"], stdin=never_ends, timeout="1s", last="64K"
        )
    assert (session.timed_out, session.returncode) == (True, -signal.SIGKILL)
    assert flows(session)


def test_a_daemon_outlives_the_recording(tmp_path):
    os.mkfifo(tmp_path / "go")
    script = '(read word < "$0"; echo "$word" > "$0") >/dev/null & exit 4'
    assert record(["sh", "-c", script, tmp_path / "go"]).returncode == 4
    (tmp_path / "go").write_text("alive\n")
    assert (tmp_path / "go").read_text() == "alive\n"


def test_a_temporary_session_lasts_until_it_is_closed_or_saved(tmp_path):
    with record([behaviour("oddities.S")]) as session:
        path, data = session.path, session.streams[0].data
        session.save(tmp_path / "kept")
    assert not path.exists()
    assert data == ptcap.load(tmp_path / "kept").streams[0].data


def test_threads_record_at_once_and_no_child_is_lost():
    with subprocess.Popen(["sh", "-c", "exit 9"]) as child, ThreadPoolExecutor(3) as pool:
        sessions = pool.map(lambda n: record(["sh", "-c", f"exit {n}"]), range(3))
        assert [session.returncode for session in sessions] == [0, 1, 2]
        assert child.wait() == 9


def test_an_exception_in_the_caller_kills_the_target_and_keeps_the_session(tmp_path):
    pids = []

    def fail(recording):
        pids.append(recording.pid)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        record(["sleep", "1000"], on_start=fail, output=tmp_path / "s")
    assert not psutil.pid_exists(pids[0])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"argv": []}, "no command"),
        ({"argv": ["a\0"]}, "NUL"),
        ({"cwd": "/nonexistent"}, "does not exist"),
        ({"env": {"A=B": ""}}, "environment variable"),
        ({"input": "text"}, "encode it"),
        ({"stdout": 9999}, "cannot redirect"),
        ({"cpu": "3-1"}, "not a list of CPUs"),
        ({"last": "much"}, "not a size"),
        ({"duration": 0}, "would record nothing"),
        ({"backend": "magic"}, "choose auto"),
        ({"last": "1M", "sample": "cycles"}, "cannot be combined"),
        ({"lsat": 1}, "no option 'lsat'"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ptcap.UsageError, match=message):
        ptcap.run(**{"argv": ["true"], **arguments})


@pytest.mark.parametrize("runs", [30, pytest.param(1000, marks=pytest.mark.soak)])
def test_a_recorder_shares_images_and_leaks_nothing(runs, tmp_path, monkeypatch):
    def usage():
        gc.collect()
        return me.num_fds(), supervisor.num_fds(), supervisor.num_threads(), supervisor.children()

    program, me = behaviour("oddities.S"), psutil.Process()
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    others = me.children()
    with ptcap.Recorder(backend="software") as recorder:
        with pytest.raises(ptcap.LaunchError):
            recorder.run(["/nonexistent"])
        with recorder.run([program]) as first, recorder.run([program]) as second:
            assert first.mappings[0].image.samefile(second.mappings[0].image)
        (supervisor,) = set(me.children()) - set(others)
        before, memory = usage(), supervisor.memory_info().rss
        for _ in range(runs):
            with recorder.run([program], input=b"", stdout=PIPE) as session:
                assert session.returncode == 0
        assert usage() == before
        assert supervisor.memory_info().rss - memory < 4 << 20
    assert (me.children(), list(tmp_path.iterdir())) == (others, [])
    with pytest.raises(ptcap.UsageError, match="closed"):
        recorder.run([program])


def test_a_recorder_works_on_in_forks():
    script = """if True:
        import multiprocessing, ptcap
        recorder = ptcap.Recorder(backend="software")
        def status(n):
            with recorder.run(["sh", "-c", f"exit {n}"]) as session:
                return session.returncode
        assert status(1) == 1
        with multiprocessing.get_context("fork").Pool(2) as pool:
            print(pool.map(status, [2, 3]), status(4))
    """
    assert subprocess.check_output([sys.executable, "-c", script]) == b"[2, 3] 4\n"


def test_the_library_prints_nothing_and_leaves_signals_alone():
    script = """if True:
        import ptcap, signal
        state = lambda: [*map(signal.getsignal, range(1, 32)), signal.pthread_sigmask(0, ())]
        before = state()
        assert ptcap.run(["true"], backend="software").returncode == 0 and state() == before
    """
    done = subprocess.run([sys.executable, "-Wall", "-c", script], capture_output=True, check=False)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_a_proc_that_says_as_little_as_gvisors(monkeypatch):
    from ptcap.capture.caller import inherit

    before = signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    try:
        told = inherit.command("true", {})
        monkeypatch.setattr("ptcap.capture.target.procfs.status", lambda _: {"Name": "python"})
        assert inherit.command("true", {}) == told
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert signal.SIGUSR1 in told.ignored_signals
