"""A model of the Intel PT PMU, on which perf and ptcap record unmodified. See README.md."""

import hashlib
import os
from pathlib import Path
from types import SimpleNamespace

from tests.support import build
from tests.virtual_pmu.sysfs import build_sysfs

NATIVE = Path(__file__).parent / "native"


def library():
    """The preload library, compiled once for each state of its sources."""
    main = NATIVE / "virtual_pmu.c"
    others = sorted(set(NATIVE.glob("*.c")) - {main})
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in others)).hexdigest()
    flags = ["-shared", "-fPIC", "-fvisibility=hidden", "-ldl", f"-DSOURCES={digest}"]
    return build(main, *map(str, others), *flags)


class VirtualPmu:
    """A PMU in the new folder `directory`. Processes started with `env` see it.

    `trace` is what each buffer is fed: bytes, a file (`{cpu}` in its name gives each CPU its
    own), or a dict of bytes by CPU. `rate` is in bytes per millisecond that the target runs; by
    default the whole trace is due at once. `before_6_12` refuses what kernels then did: an
    inherited event that samples its own count. `before_5_13` also refuses `remove_on_exec`, and
    filters by address alone. A PMU that `executes` makes the true trace of a fork server's
    children, by single-stepping them.
    """

    def __init__(
        self,
        directory,
        trace=b"",
        *,
        rate=0,
        loop=False,
        lossy=False,
        no_tsc=False,
        open_errno=0,
        before_6_12=False,
        before_5_13=False,
        executes=False,
        caps=None,
    ):
        if loop and not rate:
            raise ValueError("loop needs a rate")
        directory = Path(directory).absolute()
        self._state = directory / "state"
        self._state.mkdir(parents=True)
        self._state.chmod(0o777)  # tests also record as another user
        (self._state / "log").touch()
        (self._state / "log").chmod(0o666)
        self.sysfs = build_sysfs(directory / "sys", caps or {})
        self.trace = _store(trace, directory)
        switches = dict(rate=rate, loop=loop, lossy=lossy, no_tsc=no_tsc, open_errno=open_errno)  # noqa: C408
        switches |= {"before_6_12": before_6_12 or before_5_13, "before_5_13": before_5_13}
        switches["executes"] = executes
        self.variables = {
            "LD_PRELOAD": ":".join(filter(None, [str(library()), os.environ.get("LD_PRELOAD")])),
            "SYSFS_PATH": str(self.sysfs),
            "VPMU_TRACE": str(self.trace),
            "VPMU_STATE": str(self._state),
            **{f"VPMU_{name.upper()}": str(int(value)) for name, value in switches.items()},
        }
        for name in {"LD_PRELOAD", "SYSFS_PATH"} & os.environ.keys():
            self.variables[f"VPMU_OUTER_{name}"] = os.environ[name]

    @property
    def env(self):
        """This process's environment, with the rig."""
        return {**os.environ, **self.variables}

    def fed(self, cpu):
        """A file that appears once the buffer of `cpu` (-1 per thread) has had its whole trace."""
        return self._state / f"fed.{cpu}"

    def until_fed(self, cpu, then="exit 0"):
        """A command that runs until `cpu` has had its whole trace, and then runs `then`."""
        return ["/bin/sh", "-c", f'until [ -e "$0" ]; do :; done; {then}', str(self.fed(cpu))]

    def log(self, kind):
        """What the PMU was asked and did: its `open`, `filter`, `aux`, `restart` or `done`."""
        lines = (self._state / "log").read_text(errors="surrogateescape").splitlines()
        return [_entry(line) for line in lines if line.startswith(f"{kind} ")]


def _store(trace, directory):
    if isinstance(trace, dict):
        for cpu, data in trace.items():
            (directory / f"cpu{cpu}.pt").write_bytes(data)
        return directory / "cpu{cpu}.pt"
    if isinstance(trace, bytes):
        (directory / "trace.pt").write_bytes(trace)
        return directory / "trace.pt"
    return Path(trace).absolute()


def _entry(line):
    numbers, _, text = line.partition(" text=")
    pairs = (field.split("=") for field in numbers.split()[1:])
    return SimpleNamespace(text=text, **{name: int(value, 0) for name, value in pairs})
