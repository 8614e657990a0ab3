"""Seeded streams from libipt's encoder, with all that hardware does and software does not."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from ptcap import decode
from tests.decode.machine import Machine
from tests.decode.pt_model import Habits
from tests.decode.sessions import MTC_PERIOD, PID, TSC_PER_CRYSTAL_TICK
from tests.decode.views import assert_views_agree, everything_in, tree_of
from tests.judges import assert_same_flow, libipt

STEPS = 6000
LOSSLESS = ("interrupts", "transactions", "power", "modes")
EVERY_HABIT = Habits(True, True, True, True, True, True, True)
CASES = {
    "plain": (Habits(), ()),
    "no return compression": (Habits(compressed_returns=False), ()),
    "long TNT": (Habits(long_tnt=True), ()),
    "deferred TIPs": (Habits(deferred_tips=True), ()),
    "address compression": (Habits(any_compression=True), ()),
    "returns across PSB": (Habits(returns_across_psb=True, psb_period=64), ()),
    "timing": (Habits(mtc=True, cyc=True), ("power",)),
    "interrupts": (Habits(), ("interrupts",)),
    "transactions": (Habits(), ("transactions",)),
    "modes": (Habits(), ("modes",)),
    "overflows": (Habits(), ("overflows",)),
    "all but overflows": (EVERY_HABIT, LOSSLESS),
    "all": (EVERY_HABIT, (*LOSSLESS, "overflows")),
}
SEEDS = [0, 1, *(pytest.param(seed, marks=pytest.mark.soak) for seed in range(2, 30))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", CASES)
def test_the_flow_is_libipts(tmp_path, case, seed):
    machine = Machine(seed, *CASES[case]).run(STEPS)
    session = machine.session(tmp_path / "s")
    ours = decode.addresses(session)
    assert_same_flow(ours, libipt.instructions(session, overflows=True))
    if not machine.overflows:
        assert_same_flow(ours, {PID: machine.ran})
    gaps = assert_views_agree(session).gaps
    assert list(gaps.counts.elements()) == ["overflow"] * machine.overflows


def coverage_of(session):
    """By the byte: a block that an interrupt leaves for good can pair with another's rest."""
    coverage, counts = decode.coverage(session), Counter()
    for span, count in coverage.blocks.items():
        counts.update(dict.fromkeys(range(span.offset, span.offset + span.size), count))
    return counts, coverage.edges, coverage.gaps


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("case", ["plain", "returns across PSB", "all but overflows", "all"])
def test_cutting_the_trace_changes_nothing(tmp_path, cut_every, case, seed):
    session = Machine(seed, *CASES[case]).run(5 * STEPS).session(tmp_path / "s")
    whole = decode.addresses(session), coverage_of(session), tree_of(decode.profile(session))
    cut_every(100)
    profile = decode.profile(session)
    assert (decode.addresses(session), coverage_of(session), tree_of(profile)) == whole
    with ThreadPoolExecutor(3) as pool:
        assert everything_in(decode.profile(session, executor=pool)) == everything_in(profile)


@pytest.mark.parametrize("start", [1, 7, 17, 700, 1501])
def test_a_stream_may_start_and_end_in_mid_packet(tmp_path, start):
    machine = Machine(start, Habits(mtc=True, any_compression=True), LOSSLESS).run(STEPS)
    part = machine.tracer.data[start:-start]
    session = machine.recording(tmp_path / "s").trace(part).session()
    (ours,) = decode.addresses(session).values()
    assert len(ours) > STEPS / 10
    assert ours.tobytes() in machine.ran.tobytes()
    # At a cut packet libipt may drop the last branch, or run on to the next.
    theirs = libipt.instructions(session)[PID]
    assert_same_flow({PID: ours[:-1]}, {PID: theirs[: len(ours) - 1]})
    beyond = {machine.instructions[address].kind for address in theirs[len(ours) :]}
    assert not beyond & {"conditional", "return"}
    assert not decode.profile(session).gaps


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("cyc", [False, True])
def test_ptwrites_and_their_times(tmp_path, cyc, seed):
    machine = Machine(seed, Habits(mtc=True, cyc=cyc, psb_period=2000), ("power",)).run(3 * STEPS)
    session = machine.session(tmp_path / "s")
    ours = [(write.value, write.address, write.time) for write in decode.ptwrites(session)]
    theirs = libipt.ptwrites(session)[PID]
    assert len(ours) > 20
    assert [write[:2] for write in ours] == [write[:2] for write in theirs]
    early = [truth[2] - write[2] for truth, write in zip(machine.written, ours, strict=True)]
    period = TSC_PER_CRYSTAL_TICK << MTC_PERIOD
    assert 0 <= min(early) <= max(early) <= (0 if cyc else period)
    # libipt gives the time of the next event where one follows at once, and estimates cycles.
    differences = sorted(abs(a[2] - b[2]) for a, b in zip(ours, theirs, strict=True))
    assert differences[len(ours) // 2] <= (period // 10 if cyc else 0)


def test_time_has_the_bits_that_tsc_packets_leave_out(tmp_path):
    machine = Machine(0, Habits(mtc=True, cyc=True))
    machine.tracer = type(machine.tracer)(machine.tracer.habits, now=(3 << 56) - 50_000)
    data = machine.run(STEPS).tracer.data
    session = machine.recording(tmp_path / "s").trace(data, reference=machine.tracer.now).session()
    times = [write.time for write in decode.ptwrites(session)]
    assert times == [time for _, _, time in machine.written]
    assert times[0] < 3 << 56 < times[-1]


def test_overlapping_snapshots_are_decoded_once(tmp_path):
    machine = Machine(3, Habits(), ("interrupts",)).run(5 * STEPS)
    data = bytes(machine.tracer.data)
    recording = machine.recording(tmp_path / "s", snapshot=True)
    for start in range(0, len(data) - 1000, 1500):
        recording.snapshot(data[start : start + 3000])
    session = recording.session()
    assert sum(stream.size for stream in session.streams) > 1.7 * len(data)
    assert_same_flow(decode.addresses(session), {PID: machine.ran})
    assert [(gap.kind, gap.is_error) for gap in decode.profile(session).gaps] == [("window", False)]
    assert sum(count.bytes for count in decode.packet_counts(session).values()) <= len(data) + 8


def test_snapshots_that_do_not_meet_are_separate_windows(tmp_path):
    machine = Machine(3, Habits()).run(5 * STEPS)
    data = bytes(machine.tracer.data)
    recording = machine.recording(tmp_path / "s", snapshot=True)
    first = data[: data.index(b"\x02\x82" * 8, 2000)]
    session = recording.snapshot(first).snapshot(data[-2000:]).session()
    assert_same_flow(decode.addresses(session), libipt.instructions(session))
    assert assert_views_agree(session).gaps.counts == {"window": 2}
