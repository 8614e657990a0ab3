"""AFL++ drives the fork server on the virtual PMU."""

import signal

import pytest

import ptcap
from ptcap.fork_server.loss_marks import LossMarks
from tests.fork_server.on_the_pmu import FUNCTION, program
from tests.judges import afl
from tests.support import PTCAP
from tests.virtual_pmu import VirtualPmu

WAYS = {
    "file": ([], ["@@"]),
    "stdin": ([], []),
    "persistent": (["--persistent", FUNCTION], []),
}
PATIENCE = ["-t", 60_000]


def command(way):
    options, arguments = WAYS[way]
    return [*PTCAP, "afl", "--backend", "direct", *options, "--", program(), *arguments]


def show_maps(tmp_path, way, inputs):
    """Each input's counters, by index."""
    (tmp_path / "in").mkdir()
    for number, data in enumerate(inputs):
        (tmp_path / "in" / str(number)).write_bytes(data)
    pmu = VirtualPmu(tmp_path / "pmu", executes=True)
    places = ["-i", tmp_path / "in", "-o", tmp_path / "out"]
    afl.run("afl-showmap", "-r", *PATIENCE, *places, "--", *command(way), **pmu.variables)
    texts = [(tmp_path / "out" / str(number)).read_text() for number in range(len(inputs))]
    return [dict(map(int, line.split(":")) for line in text.split()) for text in texts]


@pytest.mark.parametrize("way", WAYS)
def test_each_input_that_loses_trace_has_a_mark_of_its_own(tmp_path, way):
    whole, *lossy = show_maps(tmp_path, way, [b"wq", b"o1", b"o2", b"o1"])
    persistent = FUNCTION if way == "persistent" else None
    argv = [program(), *WAYS[way][1]]
    with ptcap.ForkServer(argv, backend="software", persistent=persistent, timeout=60) as server:
        assert whole == {at: count for at, count in enumerate(server.run(b"wq").bitmap) if count}
    marks = [[at for at, count in counters.items() if count == 255] for counters in lossy]
    assert marks[0] == marks[2] != marks[1]
    assert [len(mark) for mark in marks] == [1, 1, 1]


@pytest.mark.soak
@pytest.mark.parametrize("way", ["file", "persistent"])
def test_afl_fuzz_finds_the_crash_and_keeps_what_lost_trace(tmp_path, way):
    pmu = VirtualPmu(tmp_path / "pmu", executes=True)
    options = ["-t", 2000, "-D", "-E", 150, "-G", 2]
    variables = {**pmu.variables, "AFL_SKIP_BIN_CHECK": "1"}
    stats, finds = afl.fuzz(tmp_path / "afl", [b"o!"], options, command(way), **variables)
    assert stats["stability"] == "100.00%"
    assert all(b"!" in path.read_bytes() for path in finds.glob("crashes/id*"))
    assert int(stats["saved_crashes"]) > 0
    assert sum(path.read_bytes().startswith(b"o") for path in finds.glob("queue/id*")) > 5


def test_marks_take_only_untouched_counters_and_never_repeat():
    touched, shared = bytearray(b"\0\7\0\0\1"), bytearray(b"\1\0\0\0?")
    marks = LossMarks(touched, [], memoryview(shared))

    def mark(letter, status=0):
        shared[4], bitmap = ord(letter), bytearray(5)
        marks.mark(memoryview(bitmap), status)
        return bitmap.index(255)

    found = [mark(b"a"), mark(b"b"), mark(b"c", signal.SIGKILL)]
    assert sorted(found) == [0, 2, 3]
    assert [mark(b"a"), mark(b"b"), mark(b"d", signal.SIGKILL)] == found
    with pytest.raises(ptcap.RecordingError, match="3 inputs have lost trace"):
        mark(b"e")
