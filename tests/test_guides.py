"""The guides, run as they are written, in a directory of their own."""

import contextlib
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from tests.judges import afl
from tests.support import ROOT, tool

GUIDES = ROOT / "docs" / "guides"
PROMPTS = ("$ ", "(gdb) ")


def blocks(guide, *languages):
    found = re.findall(r"^```(\w+)\n(.*?)^```$", (GUIDES / guide).read_text(), re.M | re.S)
    return [text for language, text in found if language in languages]


def follow(guide, directory, edit=str):
    """Save the guide's files and type its commands. Returns what they print, and what it shows."""
    tool("gcc")
    for text in blocks(guide, "c", "python"):
        (directory / text.split()[1]).write_text(text)  # its first line is a comment that names it
    lines = "".join(blocks(guide, "console")).splitlines(keepends=True)
    script = "".join(line for line in lines if line.startswith(PROMPTS))
    script = re.sub(r"\n((?:\(gdb\) .*\n)+)", r" <<'END'\n\1END\n", script)
    script = edit(re.sub(r"^(\$|\(gdb\)) ", "", script, flags=re.M))
    environment = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    log = directory / "printed"
    with log.open("w") as file:
        place = {"cwd": directory, "env": environment, "start_new_session": True}
        shell = subprocess.Popen([tool("bash"), "-ec", script], stdout=file, stderr=file, **place)
    try:
        assert shell.wait() == 0, log.read_text()
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(shell.pid, signal.SIGKILL)
    return log.read_text(), "".join(line for line in lines if not line.startswith(PROMPTS))


def test_fuzzing(tmp_path, monkeypatch):
    tool("afl-fuzz")
    for name, value in afl.variables().items():
        monkeypatch.setenv(name, value)
    in_order = "afl-fuzz -D"  # its deterministic stages, so that the test does not depend on luck
    for output in follow("fuzzing.md", tmp_path, lambda text: text.replace("afl-fuzz", in_order)):
        assert re.search(r"^stability +: 100.00%\nsaved_crashes +: [1-9]", output, re.M)
        assert "\nbad\nstatus -11, new edges: 1\n" in output
        assert "SIGSEGV at 0x0" in output


def test_slow_call(tmp_path):
    for output in follow("slow-call.md", tmp_path):
        assert re.search(r"FUNCTION +IMAGE\n.* checksum ", output)
        assert re.search(
            r"^ +\d+ +[\d,]+ +[\d.]+ m?s +look_up > refresh_cache > \w*poll", output, re.M
        )
        assert re.search(r"^ +1 .* m?s +\[system call\]\n", output, re.M)
        assert re.search(r"^next +ptcap export perfetto slow --start", output, re.M)


def test_gate(tmp_path):
    for output in follow("gate.md", tmp_path):
        assert re.search(r"FUNCTION +IMAGE\n *\+[\d,]+ .* \w*strlen", output)
        assert re.search(r"^failed: .* and 2% is allowed\nstatus 1\n", output, re.M)


def test_crash(tmp_path):
    tool("gdb")
    for output in follow("crash.md", tmp_path):
        assert output.startswith("139\n")
        (victim,) = re.findall(r"\(struct user \*\) (0x\w+)\n", output)
        _, freed, rest = output.partition(f"Recorded: free({victim})\n")
        frames = re.findall(r"#\d +0x\w+ in (\w+) .* at chat.c:(\d+)", rest)
        assert freed and frames[:3] == [("leave", "23"), ("kick_idle", "29"), ("main", "43")]
        assert re.search(r"28\s+if \(users\[i\]->idle\)", rest)
        assert re.search(rf'Recorded: join\("bob"\) -> {victim}\n', rest)
        frames = re.findall(r"#\d +0x\w+ +(\w+)\+0x\w+ +greet.c:(\d+)", output)
        assert frames == [("copy_name", "8"), ("handle", "12"), ("main", "17")]
        assert re.search(r"greet.c:8 +ret +-> \[unmapped\] 0x414141414141", output)


def test_native_call(tmp_path):
    for output in follow("native-call.md", tmp_path):
        runs = re.findall(r"^b'\d+' (\d) (\d+) instructions", output, re.M)
        results, counts = ([int(run[column]) for run in runs] for column in (0, 1))
        assert results == [0, 0, 1]
        assert counts[0] < counts[1] < counts[2]
        assert len(re.findall(r"^0x\w+  \w", output, re.M)) == counts[0]
        assert re.search(rf"^ +1 +{counts[1]} .* check_pin +libpin.so", output, re.M)
