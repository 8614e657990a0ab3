"""Finding gdb, and what a session from someone else cannot make it do."""

import ast
import os
import shutil
import subprocess
import sys

import pytest

import ptcap
from tests.debugger.driving import check, gdb, tour
from tests.support import ROOT, build, ptcap_command, tool

ODD = "a b'\"$(touch ran-name)`touch ran-name`;\nshell touch ran-name\n"
SOCKETS = (
    "python import glob, os; own = [os.getpid(), *open(f'/proc/self/task/{os.getpid()}/children')"
    ".read().split()]; links = {os.path.realpath(fd).rpartition('[')[2][:-1] for pid in own for fd "
    "in glob.glob(f'/proc/{pid}/fd/*')}; print(len(own), [line for table in "
    "glob.glob('/proc/net/[tu][cd]p*') for line in open(table) if line.split()[9] in links])"
)


def test_a_session_runs_nothing(tmp_path):
    program = shutil.copy(build("debugger/scripted.c", "-O0"), tmp_path / ODD)
    session = ptcap.run([program], output=tmp_path / f"{ODD}out", backend="software", core=True)
    (image,) = (m.image for m in session.mappings if m.filename.startswith(f"{tmp_path}/a b"))
    home, scratch = tmp_path / "home", tmp_path / "scratch"
    for folder in (home, scratch, session.path / "ptcap"):
        folder.mkdir()
    (home / ".gdbinit").write_text("set auto-load safe-path /\nset auto-load local-gdbinit on\n")
    (session.path / ".gdbinit").write_text("shell touch ran-gdbinit\n")
    for script in ("named.py", f"{image}-gdb.py", "ptcap/__init__.py", "json.py"):
        (session.path / script).write_text("open('ran-script', 'w')\n")
    place = {"cwd": session.path, "env": {**os.environ, "HOME": home, "TMPDIR": scratch}}

    commands = ["bt", "info threads", "reverse-finish", "ptcap process", SOCKETS, "kill", "run"]
    words = [word for command in commands for word in ("-ex", command)]
    ours = [sys.executable, "-P", "-m", "ptcap", "gdb", ".", "--gdb", gdb(), "--", "-batch", *words]
    done = subprocess.run(ours, **place, capture_output=True, text=True, check=False)
    assert "touch ran-symbol" in done.stdout and "in main ()" in done.stdout
    assert r"\x1b]0;x\x07\n#$}*" in done.stdout and "\33" not in done.stdout
    assert "\n2 []\n" in done.stdout  # gdb and the stub, and no port
    assert "Don't know how to run" in done.stderr
    assert not [*tmp_path.rglob("ran-*"), *scratch.iterdir()]

    subprocess.run([gdb(), "-batch", image], **place, capture_output=True, check=False)
    assert {"ran-gdbinit", "ran-inline", "ran-script"} <= {p.name for p in session.path.iterdir()}


@pytest.mark.parametrize("flags", [(), ("-static",)])
def test_a_stripped_program_has_frames_that_can_be_left_backwards(tmp_path, flags):
    program, built = tmp_path / "bare", build("debugger/scripted.c", "-O0", *flags)
    subprocess.run([tool("strip"), built, "-o", program], check=True)
    session = ptcap.run([program], backend="software")
    rip = session.crash.registers["rip"]
    check(
        session,
        ("bt", r"#0 .* in bare\+0x\w+ \(\)\n#1 .* in bare\+0x"),
        ("print/x $rip", f"= {rip:#x}\n"),
        "reverse-finish",
        ("x/i $pc", r"call .*<bare\+0x"),
        env={name: value for name, value in os.environ.items() if name != "DEBUGINFOD_URLS"},
    )


def test_debug_files_in_the_session_are_used(tmp_path):
    program, debug = tmp_path / "split", tmp_path / "elsewhere" / "debug"
    debug.parent.mkdir()
    built = build("debugger/scripted.c", "-O0", "-static")
    subprocess.run([tool("objcopy"), "--only-keep-debug", built, debug], check=True)
    subprocess.run([tool("strip"), built, "-o", program], check=True)
    session = ptcap.run([program], backend="software")
    ptcap.decode.save_debug_files(session, [debug])
    debug.unlink()
    check(session, "up", ("frame", r"in main \(\) at .*scripted.c:\d+"))


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (None, "was not found"),
        ("echo 'Python scripting is not supported in this copy of GDB.' >&2", "cannot run Python"),
        ("echo ptcap 9.2", "is version 9.2"),
    ],
)
def test_a_gdb_that_will_not_do(tmp_path, script, message):
    if script:
        (tmp_path / "gdb").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "gdb").chmod(0o755)
    done = ptcap_command("gdb", tour("exits").path, status=1, env={"PATH": str(tmp_path)})
    assert message in done.stderr and "fix: install" in done.stderr


def test_what_cannot_be_shown_is_refused(tmp_path):
    session = tour("exits")
    assert "no thread 1" in ptcap_command("gdb", session.path, "--tid", 1, status=2).stderr
    copy = shutil.copytree(session.path, tmp_path / "copy")
    for stream in copy.glob("trace/*.pt"):
        stream.write_bytes(bytes(stream.stat().st_size))
    done = ptcap_command("gdb", copy, "--gdb", gdb(), "--", "-nx", "-batch", status=1)
    assert "altered-file" in done.stderr and "has no code that was traced" in done.stderr


def test_the_extension_suits_any_python():
    tree = ast.parse((ROOT / "src/ptcap/debugger/extension.py").read_text(), feature_version=(3, 8))
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.Import | ast.ImportFrom)]
    names = {getattr(node, "module", None) or node.names[0].name for node in imports}
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"gdb"}
