"""The `ptcap` command, which `python -m ptcap` runs too."""

import sys
from typing import NoReturn


def main() -> NoReturn:
    try:
        if sys.argv[1:2] in (["run"], ["attach"]):
            # The supervisor takes as long to start as the command line, so they start together.
            from ptcap.capture.client import command_line_client

            command_line_client()

        from ptcap import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
