"""The `ptcap` command: finds a subcommand's module, and turns errors into an exit status."""

from __future__ import annotations

import contextlib
import errno
import importlib
import os
import sys
from typing import TYPE_CHECKING, NoReturn

import click

import ptcap
from ptcap.errors import MORE_MEMORY, LaunchError, PtcapError, UsageError, name_flags
from ptcap.text import printable

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem

# Each is the `command` of the module of its name. They are described here, so that listing
# them imports none.
_GROUPS = {
    "Get a trace": {
        "run": "Record a command into a session",
        "attach": "Record a running process, and leave it running",
        "extract": "Make a session from a perf.data, bare PT or an lldb bundle",
        "doctor": "What this machine can record, why not, and the fix",
    },
    "See where the work went": {
        "report": "What ran, and how often",
        "calls": "Every call of one function, and why the slowest were slow",
        "diff": "What changed between two builds, or where two runs part",
    },
    "Find and explain crashes": {
        "afl": "Let AFL++ fuzz a program that was not built for it",
        "history": "The last things that ran",
        "gdb": "Step through a session in gdb, backwards too",
    },
    "Look after a session": {
        "info": "What is in a session",
        "verify": "Whether a session is whole",
        "debug-files": "Which images lack names or lines; add their debug files",
    },
    "Take the trace further": {
        "export": "Write a session in another tool's format",
        "packets": "The PT packets",
        "maps": "The mappings of a session",
    },
}
COMMANDS = {name: text for group in _GROUPS.values() for name, text in group.items()}
_LITTLE_MEMORY = 8 << 20


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = f"ptcap.cli.commands.{cmd_name.replace('-', '_')}"
        command: click.Command = importlib.import_module(module).command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, group in _GROUPS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), text) for name, text in group.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        from click.shell_completion import CompletionItem

        names = [name for name in COMMANDS if name.startswith(incomplete)]
        items = [CompletionItem(name, help=COMMANDS[name]) for name in names]
        return items + click.Command.shell_complete(self, ctx, incomplete)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(ptcap.__version__, message="ptcap %(version)s")
def cli() -> None:
    """Record every branch a program takes, as Intel Processor Trace.

    \b
    Examples:
      ptcap run -o out -- ./target arg    record a program
      ptcap report out                    see what ran
      ptcap doctor                        see what this machine can record
    """


def main() -> NoReturn:
    """Run the command line and exit."""
    name_flags()
    # `run` passes on its target's status, so its own failures keep out of the usual range.
    failure, bad_usage = (125, 125) if sys.argv[1:2] == ["run"] else (1, 2)
    try:
        status = cli.main(prog_name="ptcap", standalone_mode=False)
        if sys.stdout:
            sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        status = bad_usage
    except click.Abort:
        status = 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains as it exits
        status = failure
    except LaunchError as error:
        _complain(error)
        status = 127 if error.errno == errno.ENOENT else 126
    except PtcapError as error:
        _complain(error)
        status = bad_usage if isinstance(error, UsageError) else failure
    except (MemoryError, ImportError, OSError, SystemError) as error:
        if _is_out_of_memory(error):
            error.__traceback__ = None  # its frames hold what filled the memory
            _complain(PtcapError("memory ran out", remedy=MORE_MEMORY))
        elif isinstance(error, ImportError | SystemError):
            raise
        else:
            _complain(PtcapError(str(error)))
        status = failure
    sys.exit(status or 0)


def _is_out_of_memory(error: Exception) -> bool:
    if isinstance(error, ImportError):  # the loader gives no number
        return "failed to map segment" in str(error) or "Cannot allocate memory" in str(error)
    if isinstance(error, SystemError):  # as when CPython fails to allocate, and does not say so
        try:
            return not bytes(_LITTLE_MEMORY)
        except MemoryError:
            return True
    return not isinstance(error, OSError) or error.errno == errno.ENOMEM


def _complain(error: PtcapError) -> None:
    lines = [f"ptcap: {printable(error.problem)}"]
    if error.remedy:
        lines.append(f"  fix: {printable(error.remedy)}")
    with contextlib.suppress(OSError):  # the terminal may be gone
        click.echo("\n".join(lines), err=True)
