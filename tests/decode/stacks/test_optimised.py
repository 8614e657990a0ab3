"""Tail calls against callgrind, and inlined calls against llvm-symbolizer."""

import json
import random
import re
import subprocess
from collections import Counter
from functools import cache

import pytest

from ptcap import decode
from tests.decode.programs import record
from tests.decode.views import calls_by_name, everything_in, tree_of
from tests.support import build, ptcap_command, tool

FLAGS = {"c": ("-O2", "-Wl,-z,now"), "cpp": ("-O2", "-Wl,-z,now"), "rs": ()}
every_language = pytest.mark.parametrize("language", FLAGS)


def program(language):
    return build(f"stacks/optimised.{language}", *FLAGS[language])


@cache
def session_of(language):
    return record(program(language))


def callgrind(language, directory):
    """{name: inclusive instructions}."""
    output = directory / "callgrind"
    options = [
        "--skip-plt=no",
        "--compress-strings=no",
        "--compress-pos=no",
    ]
    command = [tool("valgrind"), "-q", "--tool=callgrind", f"--callgrind-out-file={output}"]
    subprocess.run([*command, *options, program(language)], check=True)
    inclusive, function = Counter(), None
    for line in output.read_text().splitlines():
        if line.startswith("fn="):
            function = line[3:]
        elif line[:1].isdigit():
            inclusive[function] += int(line.split()[1])
    return inclusive


@pytest.mark.parametrize(
    ("language", "names"),
    [
        ("c", ["work$", "relay$", "handle$", "dispatch$"]),
        ("cpp", [r"work\(", r"Sorter::run\(", r"handle\("]),
        ("rs", ["optimised::work", "optimised::handle"]),
    ],
)
def test_inclusive_counts_are_callgrinds(tmp_path, language, names):
    theirs, profile = callgrind(language, tmp_path), decode.profile(session_of(language))
    for name in names:
        (entry,) = (entry for entry in profile.functions if re.match(name, entry.function.name))
        (count,) = (n for f, n in theirs.items() if re.match(name, f) and ".cold" not in f)
        # Under valgrind, the C library picks other routines for copying.
        assert entry.inclusive_instructions == pytest.approx(count, rel=0.01 * (language == "cpp"))


def symbolized(language, addresses):
    """For each address, the name, file and line of each frame, innermost first."""
    command = [tool("llvm-symbolizer"), "--output-style=JSON", "-f=short", "-e", program(language)]
    lines = subprocess.check_output(command, input="\n".join(map(hex, addresses)), text=True)
    return [
        [(s["FunctionName"], s["FileName"], s["Line"]) for s in json.loads(line)["Symbol"]]
        for line in lines.splitlines()
    ]


def own_name(name):
    """Without type arguments. Rust's debug names number closures, and its symbols do not."""
    return re.split(r"(?<!operator)(?<!operator<)<|#", name)[0]


@every_language
def test_inlined_frames_are_llvm_symbolizers(language):
    session, chance = session_of(language), random.Random(1)
    (table,) = decode.call_tables(session, inline=True)
    own = [
        row for row, f in enumerate(table.function) if table.functions[f].image.name == "optimised"
    ]
    own = [row for row in own if table.functions[table.function[row]].kind == "inline"]
    place = decode.Cursor(session)
    file = decode.open_image(session, table.functions[table.function[own[0]]].image)
    found, addresses = [], []
    for row in sorted(chance.sample(own, 60)):
        place.seek(table.start[row])
        stack = place.stack()
        # The engine followed the calls that the cursor looks up by address.
        rows = [row]
        while table.parent[rows[-1]] >= 0:
            rows.append(table.parent[rows[-1]])
        functions = [table.functions[table.function[row]] for row in rows]
        assert [frame.function for frame in stack][-len(rows) :] == functions
        while stack:
            count = next(n for n, frame in enumerate(stack, 1) if frame.function.kind != "inline")
            frames, is_top, stack = stack[:count], place.stack()[0] == stack[0], stack[count:]
            if frames[0].function.image == file.image and frames[-1].place.source:
                found.append(frames)
                addresses.append(file.address_of(frames[0].place.offset) - (not is_top))
    assert max(map(len, found)) > 2
    for frames, theirs in zip(found, symbolized(language, addresses), strict=True):
        assert [frame.place.source.line for frame in frames] == [line for *_, line in theirs]
        for frame, (name, *_) in zip(frames[:-1], theirs, strict=False):
            assert own_name(name) in frame.function.name


@every_language
def test_inlining_only_divides_the_counts(cut_every, language):
    session = session_of(language)
    plain, inlined = decode.profile(session), decode.profile(session, inline=True)
    native = [entry for entry in inlined.functions if entry.function.kind == "native"]
    assert len(native) < len(inlined.functions)
    assert {e.function: (e.calls, e.inclusive_instructions) for e in native} == {
        e.function: (e.calls, e.inclusive_instructions) for e in plain.functions
    }
    cut_every(1)
    assert tree_of(decode.profile(session, inline=True)) == tree_of(inlined)
    assert everything_in(decode.profile(session, inline=True))[1] == inlined.functions


def test_every_command_shows_inlined_calls(tmp_path):
    path = session_of("c").path
    report = json.loads(ptcap_command("report", path, "--inline", "--json", "-j2").stdout)
    own = {f["name"]: (f["kind"], f["calls"]) for f in report["functions"]}
    assert own["outermost"] == own["innermost"] == ("inline", 100)
    assert own["handle"] == ("native", 100)
    ptcap_command("report", path, "--inline", "--html", tmp_path / "page")
    assert "innermost (inlined)" in (tmp_path / "page").read_text()
    folded = ptcap_command("export", "folded", path, "--inline", "-o", "-").stdout
    assert ";main;outermost_[i];innermost_[i];dispatch;handle;relay;work " in folded
    ptcap_command("export", "perfetto", path, "--inline", "-o", tmp_path / "timeline")
    assert b"innermost" in (tmp_path / "timeline").read_bytes()


@pytest.mark.parametrize(
    "flags", [(), ("-Wl,-z,now",), ("-fno-plt",), ("-mindirect-branch=thunk",)]
)
def test_a_stub_adds_no_level(flags):
    session = record(build("stacks/optimised.c", "-O2", "-fcf-protection=none", *flags))
    paths = [
        path[path.index("main") :] for path in tree_of(decode.profile(session)) if "main" in path
    ]
    assert ("main", "dispatch", "handle", "relay", "work") in paths
    assert {path[:2] for path in paths if len(path) == 3 and "strlen_" in path[2]} == {
        ("main", "measure")
    }


def test_endless_tail_calls_stay_few():
    profile = decode.profile(record(program("c"), "20000"))
    paths = [path for path in tree_of(profile) if "ping" in path]
    assert calls_by_name(profile)["ping"] == 20001
    assert len(paths) < 10
    inclusive = {e.function.name: e.inclusive_instructions for e in profile.functions}
    assert inclusive["ping"] == sum(tree_of(profile)[path][1] for path in paths)
    assert not [path for path in tree_of(profile) if path[-1] == "pong" and "ping" not in path]


def test_a_crash_has_its_inlined_frames(tmp_path):
    source = tmp_path / "crash.c"
    source.write_text(
        "static inline int read(int *p) { return *(volatile int *)p; }\n"
        "static inline int twice(int *p) { return 2 * read(p); }\n"
        "int *volatile wild;\n"
        "int main(void) { return twice(wild); }\n"
    )
    said = ptcap_command("run", "-o", tmp_path / "s", build(source, "-O2"), status=139).stderr
    frames = (
        r"read \(inlined\) +crash.c:1.*\n.*twice \(inlined\) +crash.c:2.*\n.*main\S* +crash.c:4"
    )
    assert re.search(frames, said)
    (thread,) = json.loads(ptcap_command("history", tmp_path / "s", "--json").stdout)["threads"]
    assert [frame["kind"] for frame in thread["stack"][:3]] == ["inline", "inline", "native"]
