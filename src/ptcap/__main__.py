"""`python -m ptcap` is the `ptcap` command."""

from ptcap.cli import main

main()
