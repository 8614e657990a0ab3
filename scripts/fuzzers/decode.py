"""Any bytes as code and trace decode to one total in every mode."""

import atexit
import functools
import shutil
import struct
import tempfile
from array import array
from pathlib import Path

from ptcap import decode
from ptcap.answers.timeline import Begin, End, Timeline
from ptcap.decode import _native as native
from ptcap.decode.code_regions import Names, Region
from ptcap.decode.records import frames_in
from ptcap.elf import Symbol, SymbolTable
from scripts.fuzzers import PADDING, is_chosen
from tests.decode.machine import Machine
from tests.decode.pt_model import Habits
from tests.decode.sessions import Recording
from tests.decode.views import assert_views_agree

PACKAGES = ["ptcap.decode"]

# An input is this header, then the trace. Its code is one of the machines', with a patch: were
# all of it in the input, most of the time would go to disassembling.
HEADER = struct.Struct("<BBH12s")  # settings, machine, the patch's place, the patch
CODE_SIZE, TRACE_SIZE, BASE = 1024, 2048, 0x40_0000
LONGEST = HEADER.size + TRACE_SIZE
WHOLE_LIBRARY = 400  # one input in so many goes through a session, which is far slower
MODES = [value for name, value in vars(native).items() if name.startswith("MODE_")]
FUNCTIONS = {f"f{at}": (at, 60) for at in range(0, CODE_SIZE, 64)}
EVENTS = ("interrupts", "transactions", "power", "overflows")


def _machine(seed):
    habits = Habits(*(bool(seed >> bit & 1) for bit in (0, 1, 2, 0, 1, 2, 3)), psb_period=100)
    return Machine(seed, habits, EVENTS, areas={BASE: 64}).run(50 + 60 * seed)


MACHINES = [_machine(seed) for seed in range(12)]


def seeds():
    for seed, machine in enumerate(MACHINES):
        yield HEADER.pack(seed * 23, seed, CODE_SIZE - 12, b"\xc3" * 12) + machine.tracer.data


def run(data):
    if len(data) >= HEADER.size:
        settings, machine, place, patch = HEADER.unpack_from(data)
        code, place = MACHINES[machine % len(MACHINES)].code[BASE], place % CODE_SIZE
        code = (code[:place] + patch + code[place + 12 :])[:CODE_SIZE].ljust(CODE_SIZE, b"\xc3")
        trace = data[HEADER.size :][:TRACE_SIZE]
        if is_chosen(data, WHOLE_LIBRARY):
            _decode_session(code, trace)
        else:
            _follow(settings, code, memoryview(PADDING + trace)[len(PADDING) :])


@functools.lru_cache(256)  # so that blocks grow hot
class _Host:
    """The code is mapped twice in a row, and again every 4 KiB."""

    def __init__(self, code):
        table = SymbolTable(Symbol(name, *place) for name, place in FUNCTIONS.items())
        self._code, self._names = code, Names(decode.Image("code"), table)
        self._region = Region(self._names, 0, CODE_SIZE, code)

    def locate(self, address, straddling):
        offset = address % CODE_SIZE
        if address & 2 * CODE_SIZE:
            return Region(self._names, 0, CODE_SIZE, b""), address - offset
        if straddling:
            return Region(self._names, offset, 1, (self._code * 2)[offset : offset + 15]), address
        return self._region, address - offset

    def is_filtered_out(self, address):
        return bool(address & 16)

    lands_at = staticmethod(lambda return_address, address: bool((return_address ^ address) & 1))
    handovers = dict


def _pointers(settings, trace):
    """For half the inputs, one of a few stack pointers at every other offset."""
    words = array("Q")
    for offset in range(0, len(trace) if settings & 1 else 0, 2):
        words.extend([1 << 63 | offset, 0x8000 + 8 * (trace[offset] % 16)])
    return words


def _follow(settings, code, trace):
    outputs, pointers = {}, _pointers(settings, trace)
    host, errata, totals = _Host(code), settings & 15, set()
    for mode in (MODES[(len(trace) + step) % len(MODES)] for step in (0, 1)):
        clock = 0, settings >> 4, 168, settings >> 6, 20
        flow = native.Flow(trace, host, mode, len(trace), errata, True, clock, 0, (BASE,), pointers)
        until, taken = 0, []
        while (stop := flow.run(until)) != native.STOP_END:
            if stop == native.STOP_CONTEXT:
                until = min(flow.now + 5000, 2**64 - 1)
                flow.leave_thread() if until & 1 else flow.forget(BASE, BASE)
            taken.append(flow.take())
        outputs[mode] = [*taken, flow.take()]
        totals.add(sum(instructions for _, _, instructions in outputs[mode]))
        flow.take_coverage()
    assert len(totals) == 1
    _assert_stacks_agree(outputs)
    counts = memoryview(native.count_packets(trace, errata)[0]).cast("Q")
    assert sum(counts[1::2]) == len(trace)
    assert sum(counts[::2]) == len(list(native.Packets(trace, errata)))
    native.find_cut(trace, errata, True)


def _assert_stacks_agree(outputs):
    """Summaries of a piece leave the same stack, and the same counts, as each of its transfers."""
    results = []
    for mode in outputs.keys() & {native.MODE_CALLS, native.MODE_TOTALS, native.MODE_TREE}:
        tally = native.Tally(True)
        spans = native.Spans(lambda function: function % 5 - 1, (0, 1, 0, 0, 0), least=5)
        stack = native.Stack(_Host, 1 << 20, True, tally, spans)
        for log, bulk, instructions in outputs[mode]:
            stack.follow(log, bulk)
            stack.move_on(instructions, 0)
        frames = frames_in(stack.frames())
        stack.clear()
        totals = {(*row[:3], row[4]) for row in struct.iter_unpack("<7Q", tally.take()[0])}
        results.append((frames, totals))
    assert results[1:] == results[:-1]


@functools.cache
def _session():
    folder = Path(tempfile.mkdtemp(prefix="ptcap-fuzz-"))
    atexit.register(shutil.rmtree, folder)
    recording = Recording(folder / "s", per_cpu=True, switch_mode=2).thread(101)
    recording.code(BASE, bytes(CODE_SIZE)).code(BASE + 512, b"\x90\xc3" * 8, time=1_020_000)
    recording.names({name: (BASE + at, size) for name, (at, size) in FUNCTIONS.items()})
    for turn in range(8):
        recording.switch(0, 1_000_000 + 5000 * turn, 100 + turn % 2, out=False)
    return recording.trace(bytes(TRACE_SIZE), cpu=0).session()


def _decode_session(code, trace):
    session = _session()
    with open(session.path / "images/code", "r+b") as file:
        file.write(code)
    session.streams[0].path.write_bytes(trace.ljust(TRACE_SIZE, b"\0"))
    assert_views_agree(session)
    decode.history(session)
    list(decode.ptwrites(session))
    events = [type(event) for event in Timeline(session).events(least=len(trace), depth=8)]
    assert events.count(Begin) == events.count(End)
