"""On PYTHONPATH, makes ptcap's supervisor fail at the first call of one of its functions.

FAULT_AT is the function's name, or its place among those that are called once recording is live.
FAULT_LOG is the file to which its name is written. With FAULT_BLOCKS, it blocks and does not raise.
"""

import os
import signal
import sys
import time

GENERATOR = 0x20
called = set()


def block():
    """The alarm of the supervisor's patience, once it is set, is brought forward."""
    while not (interval := signal.getitimer(signal.ITIMER_REAL)[1]):
        time.sleep(0.01)
    signal.setitimer(signal.ITIMER_REAL, 0.1, interval)
    time.sleep(600)


def watch(frame, event, _):
    code = frame.f_code
    if event != "call" or "/ptcap/" not in code.co_filename or code in called:
        return
    if code.co_flags & GENERATOR:  # this may be its disposal, where Python ignores an exception
        return
    if called or code.co_name == "_say_live":
        called.add(code)
        if os.environ["FAULT_AT"] in (code.co_qualname, str(len(called))):
            with open(os.environ["FAULT_LOG"], "w") as log:
                log.write(code.co_qualname)
            if os.environ.get("FAULT_BLOCKS"):
                block()
            raise MemoryError


sys.setprofile(watch)
