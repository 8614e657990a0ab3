"""The cache on disk makes a run quicker, and can do nothing else to it."""

import json
import os
import random
import shutil
import subprocess

import pytest

from ptcap.capture.host import cache_folder
from tests.capture.software.helpers import (
    behaviour,
    flows,
    passes,
    patch_supervisor,
    record,
    stops_counter,
)
from tests.judges import single_step
from tests.support import NOBODY, PTCAP, ptcap_command, tool

CPU = min(os.sched_getaffinity(0))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Where the translations go."""
    monkeypatch.setenv("PTCAP_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "translations"


@pytest.fixture
def run(monkeypatch, tmp_path, folder):
    """Records a program, checks its flow, and tells whether it found its translations."""
    stops, argv = (
        stops_counter(monkeypatch, tmp_path),
        [behaviour("flow.c", "-static"), "recursion"],
    )
    known = []

    def run(no_cache=False):
        with single_step.fixed_addresses():
            known.append(flows(passes(argv, cpu=CPU, env={}, no_cache=no_cache)))
        assert known[-1] == known[0]
        return stops() < 60

    return run


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_second_recording_finds_the_firsts_translations(run, folder):
    assert [run(), run()] == [False, True]
    assert {path.stat().st_mode & 0o777 for path in folder.iterdir()} == {0o600}
    assert folder.stat().st_mode & 0o777 == folder.parent.stat().st_mode & 0o777 == 0o700


def test_no_cache_neither_reads_nor_writes(run, folder):
    assert not run(no_cache=True)
    assert not folder.parent.exists()
    run()
    before = contents(folder)
    assert not run(no_cache=True)
    assert contents(folder) == before


@pytest.mark.parametrize("rebuilt_in", ["another recording", "the same recording", "old age"])
def test_a_program_rebuilt_with_the_same_path_size_time_and_build_id(
    tmp_path, folder, monkeypatch, rebuilt_in
):
    if rebuilt_in == "old age":  # in the same recording, which compares an old file only once
        patch_supervisor(
            monkeypatch,
            "from ptcap.capture.software.translator import library; library._AT_REST = 0",
        )
    source, program = tmp_path / "status.S", tmp_path / "status"
    for status in (1, 2):
        # The samples that name the cache's file miss the page with the difference.
        source.write_text(
            f".globl _start; .skip 20000; _start: mov ${status}, %edi; mov $231, %eax; syscall; "
            ".skip 4000000\n"
        )
        flags = ["-nostdlib", "-static", "-Wl,--build-id=0x" + "ab" * 20]
        subprocess.run([tool("gcc"), *flags, source, "-o", f"{program}{status}"], check=True)
    step = (
        "cat status$0 > status; chmod +x status; touch -d @1000 status; "
        "./status; echo $?; sleep 0.02"
    )
    script = [step.replace("$0", number) for number in "121"]
    scripts = script if rebuilt_in == "another recording" else ["; ".join(script)]
    sessions = [record(["sh", "-c", script], cwd=tmp_path) for script in scripts]
    assert b"".join(session.stdout for session in sessions) == b"1\n2\n1\n"
    kinds = {problem.kind for session in sessions for problem in session.problems}
    assert kinds == ({"doubtful-image"} if len(sessions) == 1 else set())


def test_only_the_pages_decide_whether_a_file_is_used(tmp_path, folder, monkeypatch):
    patch_supervisor(
        monkeypatch,
        "from ptcap.capture.software.translator import disk_cache; "
        "disk_cache.DiskCache.name_for = lambda self, shape, read: str(shape.size)",
    )
    program = behaviour("changing_code.c")
    for order in ((1, 2), (2, 1)):
        plugins = [behaviour("plugin.c", "-shared", "-fPIC", f"-DANSWER={n}") for n in (1, 2)]
        copies = [shutil.copy(plugins[n], tmp_path / f"{order[n]}.so") for n in (0, 1)]
        passes([program, "reloaded_library", *copies])


def flip_a_byte(path, choose):
    data = bytearray(path.read_bytes())
    data[choose.randrange(len(data))] ^= 0x10
    path.write_bytes(data)


def replace_with_a_fifo(path, _):
    path.unlink()
    os.mkfifo(path)


DAMAGE = {
    "a byte": flip_a_byte,
    "cut": lambda path, choose: os.truncate(path, choose.randrange(path.stat().st_size)),
    "empty": lambda path, _: os.truncate(path, 0),
    "noise": lambda path, choose: path.write_bytes(choose.randbytes(path.stat().st_size)),
    "a fifo": replace_with_a_fifo,
    "writable by others": lambda path, _: path.chmod(0o666),
}


def test_a_damaged_cache_is_only_slower_and_is_mended(run, folder):
    run()
    for name, damage in DAMAGE.items():
        for path in folder.iterdir():
            damage(path, random.Random(name))
        assert not run(), name
    assert run()


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files away")
@pytest.mark.parametrize("theirs", ["the cache", "its folder", "its files"])
def test_another_users_cache_is_not_trusted(run, folder, theirs):
    run()
    before = contents(folder)
    paths = {"the cache": [folder.parent], "its folder": [folder], "its files": folder.iterdir()}
    for path in paths[theirs]:
        os.chown(path, NOBODY, NOBODY)
    assert not run()
    if theirs != "its files":
        assert contents(folder) == before
        assert "another user" in ptcap_command("doctor").stdout


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give files away")
def test_under_sudo_nothing_is_put_in_the_users_home(tmp_path, monkeypatch):
    monkeypatch.delenv("PTCAP_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    assert cache_folder.path() == str(tmp_path / ".cache" / "ptcap")
    os.chown(tmp_path, NOBODY, NOBODY)
    assert cache_folder.path() == os.path.expanduser("~root/.cache/ptcap")


@pytest.mark.parametrize("place", ["/dev/null/cache", "/proc/cache"])
def test_a_cache_that_cannot_be_written(run, monkeypatch, place):
    monkeypatch.setenv("PTCAP_CACHE", place)
    assert [run(), run()] == [False, False]


def test_ten_runs_fill_one_cache_at_once(run, folder, tmp_path):
    argv = [behaviour("flow.c", "-static"), "recursion"]
    commands = [
        [*PTCAP, "run", "-q", "--backend=software", "-o", tmp_path / str(n), *argv]
        for n in range(10)
    ]
    runs = [subprocess.Popen(command, stdout=subprocess.PIPE) for command in commands]
    assert [(run.communicate()[0], run.returncode) for run in runs] == [(b"ok\n", 0)] * 10
    assert not any("." in name for name in contents(folder))
    assert [run(), run(no_cache=True)] == [True, False]


def test_the_least_recently_used_files_make_way(run, folder):
    run()
    ours = contents(folder).keys()
    for name, age in (("old", 2000), ("newer", 1000)):
        (folder / name).touch()
        os.truncate(folder / name, 600 << 20)
        os.utime(folder / name, (0, folder.stat().st_mtime - age))
    record(["true"], no_cache=False)
    assert {"newer", *ours} <= set(os.listdir(folder))
    assert not (folder / "old").exists()


def test_doctor_shows_its_place_and_size(run, folder):
    run()
    size = sum(map(len, contents(folder).values()))
    found = json.loads(ptcap_command("doctor", "--json").stdout)["cache"]
    assert (found["path"], found["size"], found["problem"]) == (str(folder.parent), size, None)
    assert str(folder.parent) in ptcap_command("doctor").stdout
