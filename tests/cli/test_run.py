"""`ptcap run` as a shell sees it, on the software backend."""

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import termios

import psutil
import pytest

import ptcap
from ptcap.capture.target import procfs
from tests.capture.software.helpers import behaviour, flows, running, worker
from tests.support import (
    NOBODY,
    PTCAP,
    build,
    is_alive,
    ptcap_command,
    tool,
    unprivileged,
    wait_until,
)

RUN = [*PTCAP, "run", "--backend=software"]


@pytest.fixture(autouse=True)
def in_a_scratch_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments, **options):
    return ptcap_command(*RUN[len(PTCAP) :], *arguments, **options)


def take_terminal():
    fcntl.ioctl(0, termios.TIOCSCTTY, 0)


def test_the_summary_and_the_default_name():
    run("--", behaviour("oddities.S"))
    done = run(behaviour("oddities.S"))
    assert done.stdout == ""
    assert "not Intel PT hardware" in done.stderr
    assert done.stderr.splitlines()[-1].split() == ["next", "ptcap", "report", "ptcap-oddities-2"]
    assert run("-q", behaviour("oddities.S")).stderr == ""
    assert json.loads(run("--json", behaviour("oddities.S")).stderr)["backend"] == "software"


@pytest.mark.parametrize(
    ("script", "status"), [("exit 7", 7), ("exit 129", 129), ("exit 255", 255), ("kill -9 $$", 137)]
)
def test_the_exit_status_is_the_targets(script, status):
    run("sh", "-c", script, status=status)


def test_commands_that_cannot_run(tmp_path):
    (tmp_path / "plain").write_text("echo no interpreter named\n")
    (tmp_path / "orphan").write_text("#!/nonexistent\n")
    (tmp_path / "orphan").chmod(0o755)
    assert "write ./plain" in run("plain", status=127).stderr
    assert "chmod +x" in run("./plain", status=126).stderr
    assert "interpreter" in run("./orphan", status=127).stderr
    assert "directory" in run("/", status=126).stderr
    assert "no command" in run(status=125).stderr
    assert "cannot write" in run("--ready-file=no/where", "touch", "ran", status=125).stderr
    assert "--nonsense" in run("--nonsense", "true", status=125).stderr
    assert sorted(os.listdir()) == ["orphan", "plain"]
    (tmp_path / "plain").chmod(0o755)
    assert run("./plain").stdout == "no interpreter named\n"


def test_an_output_is_replaced_only_by_force_and_only_if_it_is_a_session():
    run("-o", "out", behaviour("oddities.S"))
    assert "--force" in run("-o", "out", "touch", "ran", status=125).stderr
    assert "not a session" in run("--force", "-o", "..", "touch", "ran", status=125).stderr
    run("--force", "-o", "out", "true")
    assert (os.listdir(), ptcap.load("out").target.argv) == (["out"], ["true"])


def test_awkward_names_stay_text():
    program = shutil.copy(worker(), os.fsdecode(b"./t\xc3\xb6 \x1b[1m\xff\n"))
    assert "\x1b" not in run("-o", "out", program, "loop_200", "two words", "").stderr
    session = ptcap.load("out")
    assert session.target.argv == [program, "loop_200", "two words", ""]
    assert session.mappings[0].filename == os.path.abspath(program)
    assert session.problems == []
    assert flows(session)


@pytest.mark.parametrize(
    "probe",
    [
        "/usr/bin/env",
        "/bin/grep -E '^(Sig[IB]|Umask)' /proc/self/status",
        "/bin/grep files /proc/self/limits",
        "/bin/ls /proc/self/fd",
    ],
)
def test_the_target_inherits_what_it_would_without_us(probe):
    above_the_limit = "exec 300</dev/null; ulimit -Sn 200"
    script = f"trap '' HUP CHLD; umask 027; {above_the_limit}; exec \"$@\" {probe} <&- 7</dev/null"
    # close_fds=False makes it a posix_spawn, whose child ignores glibc's own two signals.
    native, traced = (
        subprocess.run(
            ["/bin/bash", "-c", script, "-", *prefix],
            env={},
            close_fds=False,
            capture_output=True,
            check=True,
        )
        for prefix in ([], RUN)
    )
    assert traced.stdout == native.stdout


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_target_once(send, number):
    with running([*RUN, "-o", "out", worker(), "counts_signals"], process_group=0) as process:
        assert process.stdout.readline() == b"0\n"
        send(process.pid, number)
        assert process.stdout.readline() == b"%d\n" % number
        process.send_signal(signal.SIGUSR1)  # it is passed on after the first
        assert (process.communicate()[0], process.returncode) == (b"ok\n", 0)
    assert ptcap.load("out").complete


@pytest.mark.parametrize("ending", ["ctrl-c", "hang up"])
def test_a_terminal_shows_progress_and_can_end_the_run(ending):
    master, slave = os.openpty()
    terminal = {"stdin": slave, "stdout": slave, "stderr": slave, "preexec_fn": take_terminal}
    env = {**os.environ, "TERM": "xterm"}
    with running(
        [*RUN, "-o", "out", "cat"], start_new_session=True, env=env, **terminal
    ) as process:
        os.close(slave)
        os.write(master, b"typed\n")
        seen = b""
        while b"recording  " not in seen or seen.count(b"typed") < 2:
            seen += os.read(master, 4096)
        if ending == "ctrl-c":
            os.write(master, b"\x03")
            assert process.wait() == 130
        os.close(master)
        assert process.wait() in ((130,) if ending == "ctrl-c" else (0, 1, 129))
    assert ptcap.load("out").complete


def test_ctrl_z_stops_both_and_fg_loses_nothing():
    with running([*RUN, "-o", "out", worker(), "serve"], process_group=0) as process:
        assert process.stdout.readline() == b"ready\n"
        (target,) = [p for p in psutil.Process(process.pid).children(True) if p.name() == "worker"]
        os.killpg(process.pid, signal.SIGTSTP)
        assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])
        wait_until(lambda: procfs.status(target.pid)["State"][0] in "tT")
        os.killpg(process.pid, signal.SIGCONT)
        assert (process.communicate(b"\n")[0], process.returncode) == (b"ready\nok\n", 0)
    assert len(flows(ptcap.load("out"))) == 3


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_killing_ptcap_leaves_a_session_and_no_process(send):
    with running([*RUN, "-o", "out", worker(), "serve"], process_group=0) as process:
        assert process.stdout.readline() == b"ready\n"
        family = psutil.Process(process.pid).children(recursive=True)
        send(process.pid, signal.SIGKILL)
        wait_until(lambda: not any(map(is_alive, family)))
    assert (os.listdir(), ptcap.load("out").returncode) == (["out"], -signal.SIGKILL)


def test_a_full_disk_keeps_what_was_written_and_the_target_runs_on():
    script = (
        'mkdir small; mount -t tmpfs -o size=6M none small; "$@"; s=$?; cp -r small/out .; exit $s'
    )
    argv = [
        *RUN,
        "--max-size=1G",
        "-o",
        "small/out",
        behaviour("crashes.c"),
        "after_seconds_of_work",
    ]
    private = [tool("unshare"), "--map-root-user", "--mount"]
    if subprocess.run([*private, "true"], check=False).returncode:
        pytest.skip("this user may not make a mount namespace")
    done = subprocess.run(
        [*private, "sh", "-c", script, "-", *argv], capture_output=True, check=False
    )
    assert done.returncode == 139, done.stderr
    assert b"No space left" in done.stderr
    session = ptcap.load("out")
    assert not session.complete
    assert session.streams[0].size > 1 << 20
    assert not ptcap.decode.profile(session).gaps
    assert not re.search(rb"\bperf\b(?!\.data)", done.stderr)


def test_an_unprivileged_user_can_record(tmp_path):
    tmp_path.chmod(0o777)
    argv = [*unprivileged(), *RUN, "-o", "out", behaviour("tasks.c"), "spawns"]
    assert subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout == b"ok\nok\n"
    assert len(flows(ptcap.load("out"))) == 3


def test_a_program_that_makes_itself_undumpable(tmp_path):
    tmp_path.chmod(0o777)
    argv = [*unprivileged(), *RUN, "-o", "out", behaviour("obstacles.c"), "undumpable"]
    assert subprocess.run(argv, stdout=subprocess.PIPE, check=True).stdout == b"ok\n"
    session = ptcap.load("out")
    assert "may be read only by root" in session.problems[0].message
    assert session.mappings[-1].filename == "//anon"
    assert flows(session)


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to make a set-uid program")
def test_a_set_uid_program_keeps_its_rights(tmp_path):
    tmp_path.chmod(0o777)
    os.chmod(shutil.copy(tool("id"), "id"), 0o4755)
    native, child, target = (
        subprocess.run([*unprivileged(), *argv, "./id", "-u"], capture_output=True, check=False)
        for argv in (["env"], [*RUN, "env"], RUN)
    )
    assert (child.stdout, b"set-id" in child.stderr) == (native.stdout, True)
    assert (target.returncode, b"sudo" in target.stderr) == (125, True)


@pytest.mark.skipif(os.geteuid() != 0, reason="it takes root to give files away")
def test_under_sudo_the_session_is_the_users(tmp_path):
    run("-o", "out", "true", env={**os.environ, "SUDO_UID": str(NOBODY), "SUDO_GID": str(NOBODY)})
    assert {path.stat().st_uid for path in tmp_path.rglob("*")} == {NOBODY}


def test_a_warm_run_starts_python_once_and_imports_nothing_heavy(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\n"
        "def note(*words):\n"
        f"    with open({str(tmp_path / 'log')!r}, 'a') as log: print(*words, file=log)\n"
        "caller = os.getpid()\n"
        "note('python')\n"
        "sys.addaudithook(lambda event, given: event == 'import' and os.getpid() != caller"
        " and note(given[0]))\n"
    )
    source = tmp_path / "exits.S"
    source.write_text(".globl _start; _start: xor %edi, %edi; mov $231, %eax; syscall\n")
    for _ in range(2):
        (tmp_path / "log").unlink(missing_ok=True)
        env = os.environ | {"PYTHONPATH": str(tmp_path)}
        ptcap_command("run", "--backend=software", build(source), cwd=tmp_path, env=env)
    noted = (tmp_path / "log").read_text().split()
    assert noted.count("python") == 1 and "ptcap.capture.software.backend" in noted
    heavy = {"click", "dataclasses", "iced_x86", "psutil", "shutil", "subprocess", "traceback"}
    assert not heavy & set(noted)
