"""Recording on the virtual PMU."""

import contextlib
import os
import random
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil
import pytest

import ptcap
from tests.support import PTCAP, build, missing, tool
from tests.virtual_pmu import VirtualPmu

PSB = b"\x02\x82" * 8 + b"\x02\x23"
CPUS = sorted(os.sched_getaffinity(0))
CPU = CPUS[-1]

both_backends = pytest.mark.parametrize("backend", ["perf", "direct"])


def packets(size, seed=0):
    """Exactly `size` bytes of PT. Many packets end in zeros, which look like perf's padding."""
    chosen, trace = random.Random(seed), bytearray()
    while len(trace) < size - 32:
        if len(trace) % 1024 < 8:
            trace += PSB
        trace += chosen.choice([b"\0", b"\x19%c\0\0\0\0\0\0", b"\x2d%c\0", b"\x59%c"]).replace(
            b"%c", chosen.randbytes(1)
        )
    return bytes(trace.ljust(size - 3, b"\x06") + b"\x2d\x01\x00")


def two_cpus():
    return CPUS[-2:] if len(CPUS) > 1 else missing("there is only one CPU")


def steps(*pairs):
    """A command that takes these steps: see programs/hardware/steps.c."""
    return [str(build("hardware/steps.c", "-ldl")), *map(str, pairs)]


@contextlib.contextmanager
def process(command):
    """A program that has reached its first `ask`. Answered, it must exit with 7."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen(command, **pipes) as child:
        while child.stdout.readline() != b"?\n":
            pass
        yield child
        with contextlib.suppress(BrokenPipeError):
            child.stdin.write(b"\n")
        child.stdout.read()
    assert child.returncode == 7


def kinds(session):
    return {problem.kind for problem in session.problems}


def streams(session):
    return {stream.cpu: bytes(stream.data) for stream in session.streams}


def segments(stream):
    return [bytes(stream.data[segment.offset : segment.end]) for segment in stream.segments]


class Group(subprocess.Popen):
    """A process group that a failing test does not wait for."""

    def __exit__(self, kind, *rest):
        if kind:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
        super().__exit__(kind, *rest)


class Rig:
    """A virtual PMU and an output, for one backend. `prefix` goes before each command."""

    def __init__(self, directory, backend):
        self.directory, self.backend, self.prefix = directory, backend, []
        self.output = directory / "out"
        self.ready = directory / "ready"  # appears once `attach` is recording
        self.pmu = None
        self._made = 0
        directory.chmod(0o777)
        if backend == "perf":
            tool("perf")
        self.feed(packets(3000))

    def feed(self, trace=b"", **settings):
        """Replace the PMU."""
        self._made += 1
        self.pmu = VirtualPmu(self.directory / f"pmu{self._made}", trace, **settings)
        return self.pmu

    def appending(self, trace):
        """The steps with which the target makes `trace` itself."""
        self._made += 1
        path = self.directory / f"piece{self._made}"
        path.write_bytes(trace)
        return "trace", self.pmu.trace, "feed", path

    def command(self, verb, *arguments):
        options = ["--backend", self.backend, "-o", self.output, "--force"]
        options += ["--ready-file", self.ready] if verb == "attach" else []
        return [*self.prefix, *PTCAP, verb, *map(str, [*options, *arguments])]

    def run(self, *arguments, verb="run", status=0):
        done = subprocess.run(
            self.command(verb, *arguments),
            env=self.pmu.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="surrogateescape",
        )
        assert done.returncode == status, done.stderr
        assert "Traceback" not in done.stderr
        return done

    def record(self, *options, target=None, status=0):
        """Pinned to CPU, and by default until the whole trace is fed."""
        target = target or steps("until", self.pmu.fed(CPU))
        self.last = self.run("--cpu", CPU, *options, "--", *target, status=status)
        return ptcap.load(self.output)

    def refusal(self, *options):
        """What ptcap says as it refuses, before the target has run."""
        done = self.run("--cpu", CPU, *options, "--", *steps("say", "ran"), status=125)
        assert not done.stdout
        assert not self.output.exists()
        assert "fix:" in done.stderr
        return done.stderr

    def start(self, *arguments, verb="run"):
        """ptcap in a process group of its own, with pipes to it and to its target."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        command = self.command(verb, *arguments)
        return Group(command, env=self.pmu.env, process_group=0, bufsize=0, **pipes)

    def python(self, code):
        """Run a program that uses the library, and return what it prints."""
        head = f"import ptcap; BACKEND, OUT, CPU = {self.backend!r}, {str(self.output)!r}, {CPU}\n"
        command = [*self.prefix, sys.executable, "-c", head + textwrap.dedent(code)]
        done = subprocess.run(command, env=self.pmu.env, capture_output=True, text=True)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    def processes(self):
        """Those that have this rig: ptcap, its supervisor and perf."""
        found = []
        for other in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if Path(other.environ().get("VPMU_STATE", "/")).is_relative_to(self.directory):
                    found.append(other)
        return found

    def perf(self):
        (perf,) = [found for found in self.processes() if found.name().startswith("perf")]
        return perf
