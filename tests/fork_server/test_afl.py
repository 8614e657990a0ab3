"""AFL++'s own tools drive `ptcap afl`."""

import os
import shlex
import signal
import subprocess
import time

import psutil
import pytest

from tests.capture.software.helpers import behaviour
from tests.fork_server.helpers import FUNCTION, deeds, parser, server
from tests.judges import afl
from tests.support import ptcap_command, tool

PTCAP = [afl.PTCAP, "afl", "--backend=software"]
PERSISTENT = ["--persistent", FUNCTION]


@pytest.mark.parametrize(
    ("options", "arguments"), [([], ["@@"]), ([], []), (PERSISTENT, [])], ids=str
)
def test_afl_fuzz_finds_the_crash_in_a_stripped_program(options, arguments, tmp_path):
    program = parser("-s", "-rdynamic") if options else parser("-s")
    command = [*PTCAP, *options, "--", program, *arguments]
    statistics, finds = afl.fuzz(
        tmp_path, [b"buf"], ["-D", "-t", 10000], command, AFL_BENCH_UNTIL_CRASH="1"
    )
    assert (statistics["stability"], statistics["saved_hangs"]) == ("100.00%", "0")
    crash = next(finds.glob("crashes/id*")).read_bytes()
    assert crash.startswith(b"bug")
    with server([program, *arguments]) as forks:
        assert forks.record(crash, output=tmp_path / "crash").returncode == -signal.SIGSEGV
    history = ptcap_command("history", tmp_path / "crash").stdout
    assert "SIGSEGV" in history
    assert "parser" in history


@pytest.mark.parametrize("options", [[], PERSISTENT], ids=str)
def test_afl_showmap_gives_the_servers_bitmap(options, tmp_path):
    inputs = {"dull": b"dull", "crash": b"abort", "hang": b"spin", "fork": b"daemon", "z": b"z"}
    (tmp_path / "in").mkdir()
    for name, data in inputs.items():
        (tmp_path / "in" / name).write_bytes(data)
    command = ["--", *PTCAP, *options, "--", deeds()]
    afl.run("afl-showmap", "-r", "-t", 1000, "-i", tmp_path / "in", "-o", tmp_path, *command)
    printed = afl.run(
        "afl-showmap", "-r", "-t", 60000, "-o", tmp_path / "one", *command, input=b"abort", status=2
    )
    assert "killed by signal 6" in printed
    env = os.environ | {"LD_BIND_NOW": "1"}  # as AFL sets it
    with server([deeds()], persistent=FUNCTION if options else None, env=env) as forks:
        for name, data in (("dull", b"dull"), ("z", b"z"), ("crash", b"abort"), ("one", b"abort")):
            assert afl.counters(tmp_path / name) == forks.run(data).bitmap
    assert max(afl.counters(tmp_path / "hang")) == 255


@pytest.mark.parametrize(
    ("options", "arguments"), [([], ["@@"]), ([], []), (PERSISTENT, [])], ids=str
)
def test_each_incomplete_input_has_a_mark_of_its_own(options, arguments, tmp_path):
    inputs = [b"dull", b"exec itself 1", b"exec itself 2", b"exec itself 1", b"dull"]
    (tmp_path / "in").mkdir()
    for number, data in enumerate(inputs):
        (tmp_path / "in" / str(number)).write_bytes(data)
    command = ["--", *PTCAP, *options, "--", deeds(), *arguments]
    afl.run("afl-showmap", "-r", "-t", 60000, "-i", tmp_path / "in", "-o", tmp_path, *command)
    bitmaps = [afl.counters(tmp_path / str(number)) for number in range(len(inputs))]
    assert [bitmap.count(255) for bitmap in bitmaps] == [0, 1, 1, 1, 0]
    assert bitmaps[1] == bitmaps[3]
    assert (bitmaps[0][bitmaps[1].index(255)], bitmaps[2][bitmaps[1].index(255)]) == (0, 0)


def test_a_preload_reaches_the_program(tmp_path):
    plugin = behaviour("plugin.c", "-shared", "-fPIC", "-DANSWER=2")
    command = ["-t", 60000, "-o", tmp_path / "map", "--", *PTCAP, "--", "printenv", "LD_PRELOAD"]
    assert f"{plugin}\n" in afl.run("afl-showmap", *command, AFL_PRELOAD=str(plugin))


def test_afl_tmin(tmp_path):
    (tmp_path / "long").write_bytes(b"bug and much more")
    files = ["-i", tmp_path / "long", "-o", tmp_path / "short", "-f", tmp_path / "now"]
    afl.run("afl-tmin", "-t", 10000, *files, "--", *PTCAP, "--", parser(), "@@")
    assert (tmp_path / "short").read_bytes() == b"bug"


def test_afl_cmin(tmp_path):
    (tmp_path / "in").mkdir()
    for name, data in {"a": b"ff", "same": b"gg", "other": b"00"}.items():
        (tmp_path / "in" / name).write_bytes(data)
    folders = ["-i", tmp_path / "in", "-o", tmp_path / "out"]
    afl.run("afl-cmin", "-t", 60000, *folders, "--", *PTCAP, "--", parser(), "@@")
    kept = {path.name for path in (tmp_path / "out").iterdir()}
    assert kept in ({"a", "other"}, {"same", "other"})


@pytest.mark.parametrize("source", [["-i", "in"], []], ids=str)
def test_nothing_outlives_a_tool_that_is_killed_during_a_hang(source, tmp_path):
    (tmp_path / "in").mkdir()
    (hang := tmp_path / "in" / "hang").write_bytes(b"hang with children")
    argv = [tool("afl-showmap"), "-q", "-t", "600000", *source, "-o", "out", "--", *PTCAP, deeds()]
    env = os.environ | afl.variables()
    with hang.open() as stdin, subprocess.Popen(argv, cwd=tmp_path, env=env, stdin=stdin) as shown:
        while len(family := psutil.Process(shown.pid).children(recursive=True)) < 8:
            assert shown.poll() is None
            time.sleep(0.05)
        shown.kill()
    while any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family):
        time.sleep(0.05)


def test_a_refusal_reaches_the_user_of_afl(tmp_path):
    (tmp_path / "seed").write_bytes(b"seed")
    files = ["-i", tmp_path / "seed", "-o", tmp_path / "short", "-f", tmp_path / "now"]
    printed = afl.run("afl-tmin", *files, "--", *PTCAP, "--", deeds(), status=1, EARLY_THREAD="1")
    assert "has started threads before main" in printed


def test_by_hand_it_prints_the_command():
    arguments = ["afl", "--filter", "libc", "--", str(parser()), "@@"]
    printed = ptcap_command(*arguments).stdout
    assert f"counted in {parser()}, /" in printed
    line = next(line for line in printed.splitlines() if "afl-fuzz" in line)
    assert shlex.split(line)[-len(arguments) :] == arguments
    assert "no function mian" in ptcap_command("afl", "--fork-at=mian", parser(), status=2).stderr
