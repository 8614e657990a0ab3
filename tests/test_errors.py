"""Errors name keywords for the library's callers, and flags on the command line."""

import inspect
import pickle

import pytest

import ptcap
from ptcap import cli, export
from tests.support import ptcap_command


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("replace it with --force, or not", "replace it with force=True, or not"),
        ("raise --max-size.", "raise max_size=."),
        ("--last and --trigger set it", "last= and trigger= set it"),
        ("pass --backend software; or --pt tsc=1", 'pass backend="software"; or pt="tsc=1"'),
        ("--last 4 KiB is too small", 'last="4 KiB" is too small'),
        ("give --binary one of a, b", "give binary= one of a, b"),
        ("use `ptcap run --backend software`", None),
        ("start it with --cap-add IPC_LOCK", None),
        ("cannot read a--force, --force.txt or ./--cpu/x", None),
    ],
)
def test_flags_become_keywords(written, read):
    error = pickle.loads(pickle.dumps(ptcap.UsageError(written, remedy=written)))
    assert (error.problem, error.remedy) == (read or written, read or written)


@pytest.mark.parametrize(
    ("command", "function"),
    [("run", ptcap.run), ("extract", ptcap.extract), ("export", export.export)],
)
def test_every_flag_that_is_a_keyword_is_known(command, function):
    from ptcap.capture.options import RecordingOptions

    keywords = {*inspect.signature(function).parameters, *RecordingOptions.__annotations__}
    for parameter in cli.cli.get_command(None, command).params:
        if parameter.name in keywords and (flag := parameter.opts[-1]).startswith("--"):
            assert str(ptcap.UsageError(flag)).startswith(f"{parameter.name}=")


def test_the_supervisors_errors_suit_their_caller(tmp_path):
    with pytest.raises(ptcap.UsageError, match=r"cannot honour buffer_size=;"):
        ptcap.run(["true"], backend="software", buffer_size="1M")
    options = ["--backend=software", "--buffer-size=1M", "-o", tmp_path / "s"]
    assert "honour --buffer-size\n" in ptcap_command("run", *options, "true", status=125).stderr
