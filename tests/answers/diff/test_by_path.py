"""Where two runs part: at marked lines, and in real programs."""

import json
import subprocess
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ptcap
from ptcap import decode
from ptcap.answers.diff.meetings import EXIT, post_dominator
from tests.decode.programs import record
from tests.support import PROGRAMS, build, ptcap_command, tool

SOURCE = PROGRAMS / "answers" / "checker.c"


def line(mark):
    lines = SOURCE.read_text().splitlines()
    return next(number for number, text in enumerate(lines, 1) if f"line: {mark} " in text)


@cache
def checked(level, *arguments):
    return record(build(SOURCE, level), *arguments)


@pytest.mark.parametrize("level", ["-O0", "-O2"])
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["5678, and longer"], []),
        (["1a3b"], [("check", "kind", True, 2)]),
        (["1a34", "x", "y"], [("check", "kind", True, 1), ("spin", "loop", True, 3)]),
        (["1a!4"], [("check", "kind", True, 1), ("check", "stop", False, 1)]),
    ],
)
def test_runs_part_at_the_marked_lines(level, arguments, expected):
    runs = checked(level, "1234"), checked(level, *arguments)
    for old, new in (runs, runs[::-1]):
        found = decode.diff_paths(old, new)
        assert [
            (d.function.name, d.source.line, d.rejoins, d.count) for d in found.divergences
        ] == [(name, line(mark), rejoins, count) for name, mark, rejoins, count in expected]
        assert found.is_same == (not expected)


def test_the_command(cut_every):
    old, same, new = (checked("-O2", text).path for text in ("1234", "5678, and longer", "1234z"))
    (found,) = json.loads(ptcap_command("diff", "--path", old, new, "--json").stdout)["divergences"]
    assert (found["file"], found["line"], found["rejoins"]) == (str(SOURCE), line("pointer"), True)
    assert found["stack"] == ["main", "finish"]
    assert (found["old"]["function"], found["new"]["function"]) == ("digit", "other")
    assert "only data differed" in ptcap_command("diff", "--path", old, same).stdout
    assert "the runs part at" in ptcap_command("diff", "--path", "--all", old, same).stdout
    cut_every(256)
    assert decode.diff_paths(ptcap.load(old), ptcap.load(new)).count == 1


def test_two_builds_are_refused():
    with pytest.raises(ptcap.UsageError, match="same build of checker"):
        decode.diff_paths(checked("-O0", "1234"), checked("-O2", "1234"))


def test_what_a_gap_hides_is_not_called_the_same():
    program = build("answers/requests.c")
    found = decode.diff_paths(*(record(program, "80000", last="8k") for _ in range(2)))
    assert found.is_same is not True
    assert all(gaps.counts["window"] for gaps in found.gaps)


def addresses_to(session, position):
    steps = zip(range(position.instructions + 1), decode.instructions(session), strict=False)
    return [instruction.address for _, instruction in steps]


def test_grep_parts_where_its_instructions_first_differ():
    old, again, new = (
        record(tool("grep"), "-c", "needle", input=text, repeatable=True, stdout=subprocess.DEVNULL)
        for text in (b"a needle\n", b"a needle\n", b"a noodle\n")
    )
    assert decode.diff_paths(old, again, everything=True).is_same
    first = decode.diff_paths(old, new, everything=True, limit=1).divergences[0]
    one, other = addresses_to(old, first.old.position), addresses_to(new, first.new.position)
    assert (one[:-1] == other[:-1], one[-1] == other[-1]) == (True, False)
    own = decode.diff_paths(old, new).divergences
    assert {divergence.function.image.name for divergence in own} == {"grep"}
    assert own[0].rejoins
    shown = ptcap_command("diff", "--path", old.path, new.path).stdout
    offsets = {own[0].offset, own[0].old.offset, own[0].new.offset}
    assert [f"grep+{offset:#x}" in shown for offset in offsets] == [True] * 3


@given(st.lists(st.sets(st.integers(EXIT, 6), min_size=1, max_size=3), min_size=7, max_size=7))
def test_the_meeting_is_the_first_node_that_every_way_has(graph):
    def leaves(start, without):
        seen, pending = set(), [start]
        while pending:
            found = graph[pending.pop()] - seen - {without}
            seen |= found
            pending += found - {EXIT}
        return EXIT in seen

    meeting = post_dominator(graph.__getitem__, 0)
    needed = {node for node in range(1, 7) if not leaves(0, node)}
    if leaves(0, None):
        assert meeting in (needed or {EXIT})
        assert not any(leaves(meeting, node) for node in needed - {meeting})
