"""AFL++'s tools, as users run them."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support import tool

# These spare the machine's own settings the changes that afl-fuzz asks for.
ANY_MACHINE = {
    "AFL_SKIP_CPUFREQ": "1",
    "AFL_I_DONT_CARE_ABOUT_MISSING_CRASHES": "1",
    "AFL_TRY_AFFINITY": "1",
    "AFL_NO_UI": "1",
    "AFL_ALLOW_TMP": "1",
    "AFL_FORKSRV_INIT_TMOUT": "60000",
}


PTCAP = Path(sys.executable).with_name("ptcap")


def variables():
    """An installation from before the command was compiled has a script in its place."""
    is_script = PTCAP.read_bytes().startswith(b"#!")
    return ANY_MACHINE | ({"AFL_SKIP_BIN_CHECK": "1"} if is_script else {})


def run(name, *arguments, status=0, input=b"", **more):
    """Run one of them, with this Python's `ptcap` on the path. Returns what it prints."""
    path = f"{PTCAP.parent}:{os.environ['PATH']}"
    done = subprocess.run(
        [tool(name), *map(str, arguments)],
        env={**os.environ, **variables(), "PATH": path, **more},
        input=input,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        check=False,
    )
    output = done.stdout.decode(errors="replace")
    assert done.returncode == status, output
    return output


def fuzz(folder, seeds, options, command, **more):
    """Run afl-fuzz in a new folder. Returns its statistics, and the folder of its finds."""
    (folder / "in").mkdir(parents=True)
    for number, seed in enumerate(seeds):
        (folder / "in" / str(number)).write_bytes(seed)
    places = ["-i", folder / "in", "-o", folder / "out"]
    run("afl-fuzz", *places, "-s", 1, *options, "--", *command, **more)
    finds = folder / "out" / "default"
    lines = (line.partition(":") for line in (finds / "fuzzer_stats").read_text().splitlines())
    return {name.strip(): value.strip() for name, _, value in lines}, finds


def counters(path):
    """The bitmap in a file of `afl-showmap -r`."""
    bitmap = bytearray(65536)
    for line in path.read_text().split():
        index, count = map(int, line.split(":"))
        bitmap[index] = count
    return bytes(bitmap)
