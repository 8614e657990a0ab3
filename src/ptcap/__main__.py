"""The `ptcap` command, which `python -m ptcap` runs too."""

import sys
from typing import NoReturn


def main() -> NoReturn:
    if sys.argv[1:2] in (["run"], ["attach"]):
        # The supervisor takes as long to start as the command line does, so they start together.
        from ptcap.capture.client import command_line_client

        command_line_client()

    from ptcap import cli

    cli.main()


if __name__ == "__main__":
    main()
