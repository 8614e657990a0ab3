"""Calls a function in a process that has the virtual PMU, which must be there from the start."""

import pickle
import subprocess
import sys
from functools import partial

from tests.support import ROOT, build

FUNCTION = "LLVMFuzzerTestOneInput"
_CALL = "import pickle, sys; sys.stdout.buffer.write(pickle.dumps(pickle.load(sys.stdin.buffer)()))"


def program():
    other = build("fuzzing/leave.S")
    return build("fuzzing/traced.c", "-O2", "-Wl,-z,now", f'-DOTHER="{other}"')


def call(pmu, function, *arguments, **options):
    job = pickle.dumps(partial(function, *arguments, **options))
    done = subprocess.run(
        [sys.executable, "-c", _CALL], input=job, env=pmu.env, cwd=ROOT, capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)
