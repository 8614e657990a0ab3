"""Backtraces and steps, against those of a live gdb on the same program."""

import json
import random
import re
import subprocess
from functools import cache

import pytest

import ptcap
from ptcap import decode
from tests.debugger.driving import drive, gdb
from tests.support import build

POINTS = 300
ANCHORS = "main", "qsort", "_dl_debug_state"  # a function of each image, to find it by

# Each point is so many times at an address since the point before.
VISIT = """
import gdb, json
points = json.load(open(POINTS))
anchors = {name: int(gdb.parse_and_eval("&" + name)) for name in {point[0] for point in points}}
found = []
for anchor, distance, times in points:
    stop = gdb.Breakpoint(f"*{anchors[anchor] + distance}", temporary=True)
    stop.ignore_count = times - 1
    gdb.execute("continue", to_string=True)
    found.append(gdb.execute("bt -frame-arguments none", to_string=True))
    if gdb.selected_inferior().connection.type == "remote":
        found[-1] = gdb.execute("ptcap position", to_string=True).split()[4] + found[-1]
json.dump(found, open(FOUND, "w"))
"""


WALK = """
import gdb, json, random
chance, found = random.Random(15), []
for _ in range(250):
    command = chance.choice(["step"] * 6 + ["next"] * 3 + ["stepi", "nexti", "until", "finish"])
    if command in ("until", "finish") and gdb.execute("bt 3", to_string=True).count("\\n") < 3:
        continue
    gdb.execute(command, to_string=True)
    frame = gdb.selected_frame()
    found.append([command, frame.name(), frame.find_sal().line, frame.pc() & 0xFFF])
json.dump(found, open(FOUND, "w"))
"""


def on_both(session, program, script, folder):
    """What a script finds from the start of main: in the session, and then live."""

    def source(name):
        given = f"POINTS, FOUND = {str(folder / 'points')!r}, {str(folder / name)!r}"
        (folder / f"{name}.py").write_text(given + script)
        return f"source {folder / name}.py"

    live = [
        word for command in ("tbreak *main", "run", source("live")) for word in ("-ex", command)
    ]
    subprocess.run([gdb(), "-nx", "-batch", *live, program], check=True, capture_output=True)
    drive(session, "ptcap call main 1", source("ours"))
    return [json.loads((folder / name).read_text()) for name in ("ours", "live")]


@cache
def recorded(program):
    return ptcap.run([program], backend="software", stdout=subprocess.DEVNULL)


def points_in(session, count, seed=15):
    """Positions within main, and how to come to each."""
    (flow,) = decode.addresses(session).values()
    (table,) = decode.call_tables(session, only=lambda function: function.name == "main")
    anchors = {}
    images = {status.image.filename: status.image for status in decode.debug_status(session)}
    for mapping in session.mappings:
        file = decode.open_image(session, images[mapping.filename])
        for name in ANCHORS:
            for symbol in file.symbols.find(name):
                bias = mapping.addr - file.address_of(mapping.pgoff)
                anchors[mapping.filename] = name, bias + symbol.address
    start = table.start[0]
    positions = sorted(random.Random(seed).sample(range(start + 1, table.end[0]), count))
    points = []
    for earlier, position in zip([start, *positions], positions, strict=False):
        address = flow[position]
        name, anchor = anchors[session.mapping_at(table.pid, address).filename]
        points.append((name, address - anchor, flow[earlier + 1 : position + 1].count(address)))
    return positions, points


def backtraces(program, count, folder):
    """Each is ours and then the live one, with only the last digits of its addresses."""
    session = recorded(program)
    positions, points = points_in(session, count)
    (folder / "points").write_text(json.dumps(points))
    ours, live = on_both(session, program, VISIT, folder)
    assert [int(text.partition(",")[0]) for text in ours] == positions
    return [
        tuple(re.sub(r"0x\w+(\w{3})| from /.*", r"\1", text) for text in pair)
        for pair in zip((text.partition(",")[2] for text in ours), live, strict=True)
    ]


def test_backtraces_equal_those_of_a_live_gdb(tmp_path):
    pairs = backtraces(build("debugger/optimised.c", "-O2"), POINTS, tmp_path)
    assert len(pairs) == POINTS
    for ours, live in pairs:
        assert ours == live
    everything = "".join(ours for ours, _ in pairs)
    assert re.search(r"#\d  mixed \(", everything)  # inlined, so with no address
    assert re.search(r"in relay \(", everything)  # which only ever jumps
    assert re.search(r"compare \(.*\n(.*\n)*.*qsort", everything)


@pytest.mark.soak
def test_steps_end_where_those_of_a_live_gdb_do(tmp_path):
    program = build("debugger/optimised.c", "-O2")
    ours, live = on_both(recorded(program), program, WALK, tmp_path)
    assert ours == live
    assert len({name for _, name, _, _ in ours}) > 8
