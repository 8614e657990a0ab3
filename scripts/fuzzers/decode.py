"""Any bytes as code and trace decode to one total in every mode."""

import atexit
import contextlib
import functools
import random
import shutil
import struct
import tempfile
import zlib
from array import array
from pathlib import Path

from ptcap import decode
from ptcap.answers.calls.naming import UnknownFunctionError
from ptcap.answers.timeline import Begin, End, Timeline
from ptcap.decode import _native as native
from ptcap.decode.code_regions import Names, Region
from ptcap.decode.records import frames_in
from ptcap.elf import Symbol, SymbolTable
from ptcap.reader.session import layout
from ptcap.reader.session.directory import load
from scripts.fuzzers import PADDING, _answers, is_chosen
from tests.decode.machine import Machine
from tests.decode.pt_model import Habits
from tests.decode.sessions import Recording
from tests.decode.views import assert_views_agree

PACKAGES = ["ptcap.decode", "ptcap.answers"]

# An input is this header, then the trace. Its code is one of a few that are disassembled only
# once, as that would take most of the time. A session's code also gets the input's own patch.
HEADER = struct.Struct("<BBH12s")  # settings, which code, the patch's place, the patch
CODE_SIZE, TRACE_SIZE, BASE = 1024, 768, 0x40_0000
LONGEST = HEADER.size + TRACE_SIZE
WHOLE_LIBRARY = 1000  # one input in so many goes through a session, which is far slower
VARIANTS = 48
MODES = [value for name, value in vars(native).items() if name.startswith("MODE_")]
FUNCTIONS = {f"f{at}": (at, 60) for at in range(0, CODE_SIZE, 64)}
EVENTS = ("interrupts", "transactions", "power", "overflows")


def _machine(seed):
    habits = Habits(*(bool(seed >> bit & 1) for bit in (0, 1, 2, 0, 1, 2, 3)), psb_period=100)
    return Machine(seed, habits, EVENTS, areas={BASE: 64}).run(40 + 25 * seed)


MACHINES = [_machine(seed) for seed in range(12)]


def seeds():
    for seed, machine in enumerate(MACHINES):
        yield HEADER.pack(seed * 23, seed, CODE_SIZE - 12, b"\xc3" * 12) + machine.tracer.data


def run(data):
    if len(data) >= HEADER.size:
        settings, variant, place, patch = HEADER.unpack_from(data)
        host, trace = _Host(variant % VARIANTS), data[HEADER.size : LONGEST]
        _follow(settings, host, memoryview(PADDING + trace)[len(PADDING) :])
        if is_chosen(data, WHOLE_LIBRARY):
            _decode_session(_patched(host.code, place % CODE_SIZE, patch), trace)


def _patched(code, place, patch):
    return (code[:place] + patch + code[place + len(patch) :])[:CODE_SIZE].ljust(CODE_SIZE, b"\xc3")


@functools.cache  # so that blocks grow hot
class _Host:
    """The code is mapped twice in a row, and again every 4 KiB, in the 128 KiB around BASE.

    Were it everywhere, a far jump could go from copy to copy for a million steps at each packet.
    """

    def __init__(self, variant):
        self.variant = variant
        self.code, chance = (
            _patched(MACHINES[variant % len(MACHINES)].code[BASE], 0, b""),
            random.Random(variant),
        )
        for _ in range(3 * (variant // len(MACHINES))):
            self.code = _patched(self.code, chance.randrange(CODE_SIZE), chance.randbytes(12))
        table = SymbolTable(Symbol(name, *place) for name, place in FUNCTIONS.items())
        self._names = Names(decode.Image("code"), table)
        self._regions = [Region(self._names, 0, CODE_SIZE, code) for code in (self.code, b"")]

    def locate(self, address, straddling):
        offset = address % CODE_SIZE
        if straddling:
            return Region(self._names, offset, 1, (self.code * 2)[offset : offset + 15]), address
        is_missing = address & 2 * CODE_SIZE or not -(1 << 16) <= address - BASE < 1 << 16
        return self._regions[bool(is_missing)], address - offset

    def is_filtered_out(self, address):
        return bool(address & 16)

    lands_at = staticmethod(lambda return_address, address: bool((return_address ^ address) & 1))
    handovers = dict


@functools.cache
def _pointers(settings):
    """For half the inputs, one of a few stack pointers at every other offset."""
    words, chance = array("Q"), random.Random(settings)
    for offset in range(0, TRACE_SIZE if settings & 32 else 0, 2):
        words.extend([1 << 63 | offset, 0x8000 + 8 * chance.randrange(16)])
    return words


def _slices(settings, host, trace, mode):
    """With their flow, which keeps their graphs alive."""
    errata, pointers = settings & 31, _pointers(settings)
    clock = 0, settings >> 4, 168, settings >> 6, 20
    flow = native.Flow(
        trace, host, mode, len(trace), errata, True, clock, 0, (BASE,), pointers, bytes(16)
    )
    until, taken = 0, []
    while (stop := flow.run(until)) != native.STOP_END:
        if stop == native.STOP_CONTEXT:
            until = min(flow.now + 5001, 2**64 - 1)
            flow.leave_thread() if until & 1 else flow.forget(BASE, BASE)
        taken.append(flow.take())
    return flow, [*taken, flow.take()]


def _follow(settings, host, trace):
    flows, outputs = {}, {}
    errata, totals = settings & 31, set()
    for mode in (MODES[(len(trace) + step) % len(MODES)] for step in (0, 1)):
        flows[mode], outputs[mode] = _slices(settings, host, trace, mode)
        totals.add(sum(instructions for _, _, instructions in outputs[mode]))
        counts = flows[mode].take_coverage()
        counts.add_to(bytearray(7))
        counts.rows()
    assert len(totals) == 1
    _assert_stacks_agree(outputs)
    if native.MODE_CALLS in outputs:
        _answers.check_census(outputs[native.MODE_CALLS], _Host, zlib.crc32(trace))
    if native.MODE_STEPS in outputs:
        seed = bytes(MACHINES[host.variant % len(MACHINES)].tracer.data)
        _flow, other = _slices(settings, host, seed, native.MODE_STEPS)
        _answers.check_paths(outputs[native.MODE_STEPS], other, settings)
    counts = memoryview(native.count_packets(trace, errata)[0]).cast("Q")
    assert sum(counts[1::2]) == len(trace)
    if is_chosen(trace, 10):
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
    path = recording.trace(bytes(TRACE_SIZE), cpu=0).session().path / layout.MANIFEST
    manifest = layout.read_manifest(path.parent) | {"files": []}  # as each input alters them
    path.unlink()
    layout.write_manifest(path, manifest)
    return load(path.parent)


def _decode_session(code, trace):
    session = _session()
    with open(session.path / "images/code", "r+b") as file:
        file.write(code)
    session.streams[0].path.write_bytes(trace.ljust(TRACE_SIZE, b"\0"))
    session = load(session.path)  # since what is known of a Session is kept from call to call
    assert_views_agree(session)
    decode.history(session)
    list(decode.ptwrites(session))
    events = [type(event) for event in Timeline(session).events(least=len(trace), depth=8)]
    assert events.count(Begin) == events.count(End)
    assert not decode.diff_paths(session, session, everything=True).count
    assert not decode.diff_costs(session, session).instructions.difference
    with contextlib.suppress(UnknownFunctionError):
        for call in decode.function_calls(session, "f0", slowest=2).calls:
            assert decode.call_detail(session, "f0", call.number).call == call
