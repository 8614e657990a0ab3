import itertools
import json
import re
import shutil
import subprocess
from collections import Counter

import pytest

import ptcap
from ptcap.elf import demangle
from ptcap.export import export
from tests import supervisors
from tests.export.decoded import branchy, sessions
from tests.export.decoded.sessions import CENSUS, SHAPES, every_run, record
from tests.export.raw.sessions import shell
from tests.support import COMPILERS, PROGRAMS, build, tool


def read(exported, source):
    """The counts of a source file's lines, and those of its functions."""
    records = exported.path.read_text(errors="surrogateescape").split("end_of_record\n")
    (text,) = (text for text in records if re.search(f"^SF:.*{source}$", text, re.M))
    lines = {int(line): int(count) for line, count in re.findall(r"^DA:(\d+),(\d+)$", text, re.M)}
    assert_consistent(text, lines)
    return lines, {name: int(n) for n, name in re.findall(r"^FNDA:(\d+),(.*)$", text, re.M)}


def branches_in(text):
    """By line, the counts of each jump's two ways."""
    found = {}
    for line, _, _, count in re.findall(r"^BRDA:(\d+),(\d+),(\d+),(\d+|-)$", text, re.M):
        found.setdefault(int(line), []).append(None if count == "-" else int(count))
    return found


def assert_consistent(text, lines):
    """The rules by which lcov 2 refuses a tracefile. Debian 12 has only lcov 1."""
    calls, hits = {n: int(c) for c, n in re.findall(r"^FNDA:(\d+),(.*)$", text, re.M)}, Counter()
    for start, name in re.findall(r"^FN:(\d+),(.*)$", text, re.M):
        if "lambda" not in demangle(name):
            hits[int(start)] += calls[name]
    for start, end in itertools.pairwise([*sorted(hits), max(lines) + 1]):
        assert start in lines
        assert bool(hits[start]) == any(lines.get(line) for line in range(start, end))
    assert all(any(counts) == bool(lines[line]) for line, counts in branches_in(text).items())


def compiled(directory, text, *flags, compiler="gcc"):
    (directory / "main.c").write_text(text)
    command = [tool(compiler), "-g", "-w", *flags, "main.c", "-o", "app"]
    subprocess.run(command, cwd=directory, check=True)
    return directory / "app"


def line_of(text):
    lines = (PROGRAMS / CENSUS).read_text().splitlines()
    return next(number for number, line in enumerate(lines, 1) if text in line)


def gcov(source, directory, *scenes):
    """The same as `read`, from an instrumented build."""
    source = PROGRAMS / source
    compiler, *flags = COMPILERS[source.suffix]
    flags += ["-w", "-O0", "--coverage", "-fprofile-update=atomic"]
    subprocess.run([tool(compiler), *flags, source, "-o", source.stem], cwd=directory, check=True)
    for scene in scenes:
        subprocess.run([directory / source.stem, scene], check=True, capture_output=True)
    command = [tool("gcov"), "--json-format", "--stdout", *directory.glob("*.gcda")]
    (file,) = json.loads(subprocess.check_output(command))["files"]
    lines = Counter()
    for line in file["lines"]:
        lines[line["line_number"]] += line["count"]
    return lines, {function["name"]: function["execution_count"] for function in file["functions"]}


@pytest.mark.parametrize(
    ("source", "flags", "scenes"),
    [
        (CENSUS, "-O0", ["family"]),
        (CENSUS, "-O0 -no-pie -gdwarf-4", ["deep", "never"]),
        (SHAPES, "-O0", [""]),
    ],
)
def test_counts_equal_gcovs(source, flags, scenes, tmp_path):
    sessions = [record(source, flags, scene).session for scene in scenes]
    lines, functions = read(export("lcov", sessions, tmp_path / "out"), source)
    their_lines, their_functions = gcov(source, tmp_path, *scenes)
    assert functions == their_functions
    twice = {line_of("fork()"), line_of("setjmp(")}  # gcov counts the call, not the returns
    shared = lines.keys() & their_lines.keys() - twice
    assert {line: lines[line] for line in shared} == {line: their_lines[line] for line in shared}
    text = (PROGRAMS / source).read_text().splitlines()
    others = [text[line - 1].strip() for line in lines.keys() ^ their_lines.keys()]
    assert [line for line in others if not re.match(r"[{}]|case |static |int main", line)] == []


@every_run
def test_genhtml_shows_the_programs_own_counts(run, tmp_path):
    tool("genhtml")
    session, counters = run()
    exported = export("lcov", session, tmp_path / "the out")
    lines, functions = read(exported, r"\.c(pp)?")
    calls = {demangle(name): count for name, count in functions.items()}
    assert {name: calls[name] for name in counters} == counters
    summary = shell(exported.command)
    assert f"({sum(map(bool, lines.values()))} of {len(lines)} lines)" in summary
    assert f"({sum(map(bool, calls.values()))} of {len(calls)} functions)" in summary


def test_optimised_code_has_its_lines_counted(tmp_path):
    session, counters = sessions.RUNS["pie"]()
    lines, _ = read(export("lcov", session, tmp_path / "out"), CENSUS)
    assert {name: lines[line_of(f"calls->{name}++")] for name in counters} == counters
    assert lines[line_of("leaf(-value)")] == 0


def test_a_snapshot_counts_the_functions_that_it_finds_running(tmp_path):
    exported = export("lcov", sessions.snapshot(), tmp_path / "out")
    lines, functions = read(exported, CENSUS)
    assert (functions["main"], lines[line_of("mmap(")], lines[line_of("fflush")]) == (1, 0, 1)
    assert "record without --last" in exported.notes[0]


def test_different_builds_merge_with_a_warning(tmp_path):
    runs = []
    for flags in ("-O0", "-O2"):
        shutil.copy(sessions.build(CENSUS, flags), tmp_path / "census")
        runs.append(supervisors.run([tmp_path / "census"], stdout=subprocess.PIPE))
    exported = export("lcov", runs, tmp_path / "out")
    assert read(exported, CENSUS)[1]["classify"] == 200
    assert "different builds" in exported.notes[0]


def test_a_library_and_a_source_with_an_odd_name_that_is_gone(tmp_path):
    tool("genhtml")
    source = tmp_path / "new\nline\udcff.c"
    source.write_text("void f(void) {}\n__attribute__((constructor)) void g(void) { f(); }\n")
    library = tmp_path / "libodd.so"
    subprocess.run([tool("gcc"), "-g", "-shared", "-fPIC", source, "-o", library], check=True)
    session = supervisors.run([tool("true")], env={"LD_PRELOAD": str(library)})
    exported = export("lcov", session, tmp_path / "out", binary="libodd")
    assert read(exported, "new\\?line\udcff.c") == ({1: 1, 2: 1}, {"f": 1, "g": 1})
    assert "will not find 1 source file" in exported.notes[0]
    assert "(2 of 2 lines)" in shell(exported.command)


def test_what_has_no_lines_is_refused_with_the_fix(tmp_path):
    session = record(CENSUS, "-O2 -g0").session
    with pytest.raises(ptcap.SessionError, match=r"in census \(build-id \w+\); build with -g"):
        export("lcov", session, tmp_path / "out")
    with pytest.raises(ptcap.UsageError, match=r"no code of libz ran; give .* census"):
        export("lcov", session, tmp_path / "out", binary="libz")


def test_branches_equal_gcovs(tmp_path):
    program = compiled(tmp_path, branchy.source(1), "-fstack-protector-all")
    session = supervisors.run([program, "abc"], stdout=subprocess.PIPE)
    exported = export("lcov", session, tmp_path / "out")
    ours = branches_in(exported.path.read_text())
    gcov(tmp_path / "main.c", tmp_path, "abc")
    command = [tool("gcov"), "-b", "--json-format", "--stdout", *tmp_path.glob("*.gcda")]
    (file,) = json.loads(subprocess.check_output(command))["files"]
    theirs = {line["line_number"]: line["branches"] for line in file["lines"] if line["branches"]}
    assert len(ours) > 30 and len(theirs.keys() - ours.keys()) < 5  # an empty `if` has no jump
    for line, counts in ours.items():
        assert sorted(c or 0 for c in counts) == sorted(way["count"] for way in theirs[line])
    ways = [count for counts in ours.values() for count in counts]
    tool("genhtml")
    assert f"({sum(map(bool, ways))} of {len(ways)} branches)" in shell(exported.command)


@pytest.mark.parametrize(
    ("compiler", "level", "seed"),
    [
        ("gcc", "-O2", 0),
        ("clang-14", "-O2", 2),
        *(
            pytest.param("gcc", level, seed, marks=pytest.mark.soak)
            for level in ("-O3", "-Os")
            for seed in range(8)
        ),
    ],
)
def test_no_optimised_line_that_ran_is_listed_as_not_run(tmp_path, compiler, level, seed):
    program = compiled(tmp_path, branchy.source(seed), level, compiler=compiler)
    session = supervisors.run([program, "abc"], stdout=subprocess.PIPE)
    exported = export("lcov", session, tmp_path / "out")
    idle = [line for line, count in read(exported, "main.c")[0].items() if not count]
    truth, _ = gcov(tmp_path / "main.c", tmp_path, "abc")
    assert len(idle) > 10
    assert [line for line in idle if truth[line]] == []
    assert "build with -O0" in exported.notes[0]


def test_inlined_copies_count_as_calls_and_add_up(tmp_path):
    session = supervisors.run([build("names/inlined.c", "-O2")], stdout=subprocess.PIPE)
    lines, functions = read(export("lcov", session, tmp_path / "out"), "inlined.c")
    text = [line.strip() for line in (PROGRAMS / "names/inlined.c").read_text().splitlines()]
    assert functions.pop("checked") in (10, 11)  # the loop's first turn may skip its entry
    assert functions == {"main": 1, "total": 1, "square": 22, "unused": 0}
    assert lines[text.index("abort();") + 1] == 0
    assert 10 < lines[text.index("sink = value;") + 1] <= 22  # no one copy ran more than 10 times


def test_functions_that_the_linker_folded_claim_nothing(tmp_path):
    tool("ld.gold")
    text = """volatile int sink;
        void used(void) { sink += 3; }
        void never(void) { sink += 3; }
        void idle(void) { sink += 4; }
        void idle_too(void) { sink += 4; }
        int main(int count) { used(); if (count > 5) never(), idle(), idle_too(); }"""
    program = compiled(tmp_path, text, "-ffunction-sections", "-fuse-ld=gold", "-Wl,--icf=all")
    exported = export("lcov", supervisors.run([program]), tmp_path / "out")
    assert read(exported, "main.c") == ({4: 0, 5: 0, 6: 1}, {"main": 1})
    assert re.search(r"folded into one, .* 2 lines .*main.c:2", exported.notes[0])


@pytest.mark.parametrize("linkage", ["static __attribute__((noinline))", ""])
def test_functions_that_gcc_folded_claim_nothing(tmp_path, linkage):
    body = "sink += 3; sink *= 7; sink ^= 9;" * 5
    text = f"""volatile int sink;
        {linkage} void idle(void) {{ {body} }}
        {linkage} void twin(void) {{ {body} }}
        __attribute__((noipa)) void target(void) {{ sink++; }}
        __attribute__((noipa)) void wrapper(void) {{ target(); }}
        int main(int count) {{ twin(); wrapper(); if (count > 5) idle(); }}"""
    program = compiled(tmp_path, text, "-Os" if linkage else "-O2", "-fno-inline-functions")
    exported = export("lcov", supervisors.run([program]), tmp_path / "out")
    lines, functions = read(exported, "main.c")
    assert (lines.get(2, 0), functions.get("idle", 0), lines[4]) == (0, 0, 1)
    assert "folded into one" in exported.notes[1]
