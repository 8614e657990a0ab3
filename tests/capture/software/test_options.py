"""Each recording option on the software backend."""

import os
import signal
import subprocess

import pytest

import ptcap
from ptcap import decode
from tests.capture.software.helpers import (
    address_of,
    behaviour,
    calls_by_perf,
    extent_of,
    flows,
    record,
    record_as_native,
    running,
    worker,
)
from tests.judges import perf, single_step
from tests.support import PTCAP, ptcap_command, wait_until

AFFINITY = ["grep", "Cpus_allowed_list", "/proc/self/status"]
CPUS = sorted(os.sched_getaffinity(0))
ENGINES = ["translate", "step"]


def packet_kinds(session):
    return {packet.kind.lower() for packet in decode.packets(session)}


def test_cpu():
    pinned = record(AFFINITY, cpu=CPUS[-1])
    assert (pinned.stdout, pinned.target.cpus) == (
        b"Cpus_allowed_list:\t%d\n" % CPUS[-1],
        CPUS[-1:],
    )
    chosen = record([worker(), "loop_200"]).target.cpus
    assert len(chosen) == 1 and chosen[0] in CPUS
    assert record([worker(), "loop_200"], cpu="all").target.cpus is None
    assert sorted(os.sched_getaffinity(0)) == CPUS


@pytest.mark.parametrize(
    ("options", "timed", "compressed"),
    [
        ({}, True, True),
        ({"preset": "timing", "per_thread": True}, True, True),
        ({"preset": "coverage"}, False, False),
        ({"pt": "noretcomp"}, True, False),
        ({"pt": "tsc=0, mtc=0"}, False, True),
    ],
)
def test_presets_and_terms(options, timed, compressed):
    session = record_as_native([worker(), "loop_200"], **options)
    assert (session.config.tsc, not session.config.noretcomp) == (timed, compressed)
    assert ("tsc" in packet_kinds(session)) == timed
    assert flows(session)[0].count(address_of(worker(), "callee")) == 200
    assert calls_by_perf(session, "callee") == 200


def test_an_exec_without_timestamps_is_reported():
    session = record(["env", worker(), "loop_200"], preset="coverage")
    assert [problem.kind for problem in session.problems] == ["untimed-code"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernel": True}, "cannot honour kernel=True"),
        ({"sample": "cpu-clock"}, "cannot honour sample="),
        ({"buffer_size": "4M"}, "cannot honour buffer_size="),
        ({"perf": "perf"}, "cannot honour perf="),
        ({"pt": "cyc=1"}, "cannot honour pt=.cyc=1"),
        ({"pt": "nonsense"}, "cannot honour pt= nonsense"),
        ({"pt": "noretcomp=0", "filter": "main"}, "cannot honour pt=.noretcomp=0"),
        ({"last": "4K"}, "below two PSB periods"),
        ({"trigger": "rare_evnt"}, "did you mean rare_event"),
        ({"filter": "nowhere"}, "no function nowhere"),
        ({"cpu": 4000}, "CPU 4000 is offline"),
    ],
)
def test_refusals_come_before_the_program_runs(tmp_path, options, message):
    with (tmp_path / "stdout").open("wb") as stdout, pytest.raises(ptcap.UsageError, match=message):
        record([worker(), "loop_200"], output=tmp_path / "out", stdout=stdout, **options)
    assert {path.name: path.stat().st_size for path in tmp_path.iterdir()} == {"stdout": 0}


@pytest.mark.parametrize("engine", ENGINES)
def test_filter_keeps_exactly_what_ran_in_its_functions(engine):
    program = worker("-static")
    callee, loop = (extent_of(program, name) for name in ("callee", "loop"))
    with single_step.fixed_addresses():
        everything = flows(record([program, "loop_200"], env={}))[0]
        session = record([program, "loop_200"], env={}, engine=engine, filter=["callee", "loop"])
    wanted = [address for address in everything if address in callee or address in loop]
    assert wanted.count(callee.start) == 200
    assert list(flows(session)[0]) == wanted
    assert list(*perf.instructions(session.path / "perf.data").values()) == wanted


def test_filter_on_a_library_and_on_part_of_a_function():
    session = record([worker(), "loop_200"], filter="libc")
    libc = next(mapping for mapping in session.mappings if "libc.so" in mapping.filename)
    assert libc.addr <= min(flows(session)[0]) <= max(flows(session)[0]) < libc.end
    ran = flows(record([worker(), "loop_200"], filter="callee"))[0]
    second, third = sorted(set(ran))[1:3]
    part = record([worker(), "loop_200"], filter=f"{second:#x}-{third:#x}")
    assert list(flows(part)[0]) == [second] * 200


def test_last_gives_a_small_session_that_ends_at_the_crash(tmp_path):
    argv = [behaviour("crashes.c"), "after_seconds_of_work"]
    done = ptcap_command(
        "run", "--backend=software", "--last=64K", "-o", tmp_path / "s", *argv, status=139
    )
    session = ptcap.load(tmp_path / "s")
    (stream,) = session.streams
    assert 56 << 10 < stream.size <= 64 << 10
    assert [segment.kind for segment in stream.segments] == ["snapshot"]
    assert flows(session)[0][-1] == int(done.stdout, 16)
    assert "null_store" in done.stderr
    assert perf.errors(session.path / "perf.data") == []


def test_last_keeps_all_of_a_short_program():
    with single_step.fixed_addresses():
        assert flows(record([worker(), "loop_200"], last="1M")) == flows(
            record([worker(), "loop_200"])
        )


def test_snapshots_on_sigusr2_and_ctrl_c(tmp_path):
    options = ["--backend=software", "--last=16K", "-o", tmp_path / "s"]
    with running([*PTCAP, "run", *options, worker(), "serve"], process_group=0) as run:
        assert run.stdout.readline() == b"ready\n"
        run.send_signal(signal.SIGUSR2)
        (staged,) = tmp_path.iterdir()
        wait_until(lambda: b"\x02\x82" * 8 in (staged / "perf.data").read_bytes())
        run.stdin.write(b"rare\n")
        assert run.stdout.readline() == b"ready\n"
        os.killpg(run.pid, signal.SIGINT)
        assert run.wait() == 130
    session = ptcap.load(tmp_path / "s")
    main = next(stream for stream in session.streams if stream.tid == session.target.pid)
    assert len(main.segments) >= 2
    assert flows(session)[0].count(address_of(worker(), "rare_event")) == 1


@pytest.mark.parametrize("spec", ["rare_event", None])
def test_a_trigger_fires_once_from_a_worker_thread(spec):
    address = address_of(worker(), "rare_event")
    session = record_as_native([worker(), "rare_in_a_thread"], trigger=spec or address, last="16K")
    history = list(perf.script(session.path / "perf.data", "--itrace=c", "--fields=tid,addr,sym"))
    (reached,) = [line.split() for line in history if "rare_event" in line]
    assert int(reached[0]) != session.target.pid
    assert all(len(stream.segments) == 1 and stream.size <= 16 << 10 for stream in session.streams)
    assert not any(address in flow for flow in flows(session))
    assert ptcap.load(session.path).returncode == 0


def test_a_trigger_in_a_library_and_one_that_never_fires():
    assert calls_by_perf(record_as_native([worker(), "loop_200"], trigger="puts"), "callee") == 200
    missed = record_as_native(
        [worker(), "loop_200"], trigger="rare_event", problems=["trigger-missed"]
    )
    assert calls_by_perf(missed, "callee") == 200


@pytest.mark.parametrize(
    ("option", "kinds"), [("--duration=1s", []), ("--max-size=1M", ["size-limit"])]
)
def test_limits_end_the_recording_and_the_target_runs_on(tmp_path, option, kinds):
    argv = [*PTCAP, "run", "--backend=software", option, "-o", tmp_path / "s"]
    with running([*argv, worker(), "busy_until_input_ends"], stderr=subprocess.PIPE) as run:
        assert b"the target is running on" in run.stderr.readline()
        session = ptcap.load(tmp_path / "s")
        assert (session.returncode, [problem.kind for problem in session.problems]) == (None, kinds)
        with open(f"/proc/{session.target.pid}/status") as status:
            assert "TracerPid:\t0\n" in status
        assert sorted(os.sched_getaffinity(session.target.pid)) == CPUS
        assert run.communicate()[0] == b"ok\n"
        assert run.returncode == 0
    assert ptcap.load(tmp_path / "s").returncode == 0
    ptcap_command("verify", tmp_path / "s", status=len(kinds))


def test_dry_run_runs_nothing(tmp_path):
    done = ptcap_command("run", "--backend=software", "--dry-run", "touch", "x", cwd=tmp_path)
    assert "runs no perf" in done.stdout
    assert not list(tmp_path.iterdir())
