"""Run a command on the virtual PMU: python -m tests.virtual_pmu --trace FILE -- COMMAND..."""

import argparse
import errno
import signal
import subprocess
import sys
import tempfile

from tests.virtual_pmu import VirtualPmu


def capability(text):
    name, _, value = text.partition("=")
    return name, int(value, 16)


def errno_name(text):
    if text not in errno.errorcode.values():
        raise ValueError(text)
    return getattr(errno, text)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.virtual_pmu", description=__doc__)
    add = parser.add_argument
    add("--trace", required=True, help="the PT bytes to feed; {cpu} gives each CPU its own file")
    add("--rate", type=int, default=0, help="bytes per ms that the target runs (default: all)")
    add("--loop", action="store_true", help="repeat the file; needs --rate")
    add("--lossy", action="store_true", help="truncate when the AUX area is full, never wait")
    add("--no-tsc", action="store_true", help="publish no TSC conversion")
    add("--open-errno", type=errno_name, default=0, metavar="EBUSY", help="fail to open like this")
    add("--cap", type=capability, action="append", default=[], metavar="NAME=HEX")
    add("command", nargs="+")
    settings = vars(parser.parse_args())
    command, caps = settings.pop("command"), dict(settings.pop("cap"))
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is for the command
    with tempfile.TemporaryDirectory(prefix="virtual-pmu-") as directory:
        try:
            status = subprocess.call(command, env=VirtualPmu(directory, caps=caps, **settings).env)
        except (OSError, ValueError) as error:
            parser.error(str(error))
    sys.exit(128 - status if status < 0 else status)


main()
