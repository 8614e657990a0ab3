"""The `ptcap` command, which `python -m ptcap` runs too."""

import contextlib
import gc
import os
import sys
from typing import NoReturn

# More than the imports make. Searching those for garbage would slow every command.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def main() -> NoReturn:
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    try:
        if _records():
            # The supervisor is a fork of this process, and imports its part while we import ours.
            from ptcap.capture.caller.client import command_line_client

            command_line_client()

        from ptcap import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)
    finally:
        gc.freeze()  # or Python would search everything once more as it exits


def launched() -> NoReturn:
    """`main` for the script that launcher.c starts, under the name that the user has typed."""
    with contextlib.suppress(OSError), open("/proc/self/comm", "wb", buffering=0) as name:
        name.write(b"ptcap")
    try:
        main()
    except SystemExit as end:
        if _records() and isinstance(end.code, int):
            _exit_at_once(end.code)
        raise


def _records() -> bool:
    return sys.argv[1:2] in (["run"], ["attach"])


def _exit_at_once(status: int) -> NoReturn:
    """Freeing each object would add a twentieth to a short recording."""
    from ptcap.capture.caller.client import command_line_client

    command_line_client().close()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError):
            stream.flush()
    os._exit(status)


if __name__ == "__main__":
    main()
