"""Any bytes as code and trace decode to one total in every mode."""

import atexit
import functools
import shutil
import struct
import tempfile
from array import array
from pathlib import Path

from ptcap import decode
from ptcap.answers.timeline import ENDLESS, LENGTHS, Begin, End, Timeline
from ptcap.decode import _native as native
from ptcap.decode.code_regions import Names, Region
from ptcap.decode.following import RECORD
from ptcap.decode.stack import Stack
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


def _follow(settings, code, trace):
    host, errata, totals = _Host(code), settings & 15, set()
    for mode in (MODES[(len(trace) + step) % len(MODES)] for step in (0, 1)):
        clock = 0, settings >> 4, 168, settings >> 6, 20
        flow = native.Flow(trace, host, mode, len(trace), errata, True, clock, 0, (BASE,))
        until, taken = 0, []
        while (stop := flow.run(until)) != native.STOP_END:
            if stop == native.STOP_CONTEXT:
                until = min(flow.now + 5000, 2**64 - 1)
                flow.leave_thread() if until & 1 else flow.forget(BASE, BASE)
            taken.append(flow.take())
        logs, _, instructions = zip(*taken, flow.take(), strict=True)
        totals.add(sum(instructions))
        flow.take_coverage()
        if mode == native.MODE_CALLS:
            _sift(settings, logs)
    assert len(totals) == 1
    counts = memoryview(native.count_packets(trace, errata)[0]).cast("Q")
    assert sum(counts[1::2]) == len(trace)
    assert sum(counts[::2]) == len(list(native.Packets(trace, errata)))
    native.find_cut(trace, errata, True)


def _sift(settings, logs):
    """Whichever calls the sieve drops, the rest leave the same stack."""
    whole, sifted = Stack(), Stack()
    limits, counts = array("Q", LENGTHS), array("Q", bytes(8 * len(LENGTHS)))
    least = (0, 5, 500, ENDLESS)[settings >> 1 & 3]
    rules = settings & 1, least, least, (20, 200) if settings & 8 else (0, ENDLESS)
    for log in logs:
        _apply(whole, log)
        while log:
            running = sifted.functions[-1] if sifted.functions else 0
            kept, taken = native.sift_calls(log, running, *rules, limits, counts)
            _apply(sifted, kept)
            log = log[taken:]
        assert (sifted.functions, sifted.returns) == (whole.functions, whole.returns)


def _apply(stack, log):
    for record in RECORD.iter_unpack(log):
        stack.transfer(*record[:5])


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
