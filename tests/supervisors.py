"""`ptcap.run`, by a supervisor that the tests of a file share.

Starting one costs several times what recording a small program does.
"""

import contextlib
import ctypes
import inspect
import os
import threading

import ptcap
from ptcap.capture.caller import client

OF_ONE_RUN = inspect.signature(ptcap.Recorder.run).parameters

_usual = None  # the surroundings, while supervisors are shared
_idle = {}  # by personality, which a target inherits from its supervisor


@contextlib.contextmanager
def shared():
    global _usual
    _usual = _surroundings()
    try:
        yield
    finally:
        _usual = None
        while _idle:
            _idle.popitem()[1].close()


def run(argv, **options):
    """A test that has changed what a new supervisor would start with gets a new one."""
    if _surroundings() != _usual or options.get("no_cache"):
        return ptcap.run(argv, **options)
    of_this_run = {name: options.pop(name) for name in list(options) if name in OF_ONE_RUN}
    personality = ctypes.CDLL(None).personality(0xFFFFFFFF)
    with ptcap.Recorder(**options) as recorder:
        recorder._repeated, recorder._client = False, _idle.pop(personality, None)
        session = recorder.run(argv, **of_this_run)
        if not session.problems:
            _idle[personality], recorder._client = recorder._client, None
    return session


def _surroundings():
    variables = {**os.environ, "PYTEST_CURRENT_TEST": ""}
    return threading.get_native_id(), os.sched_getaffinity(0), variables, client._BOOTSTRAP
