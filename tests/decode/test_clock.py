"""Times between TSC packets. Each `*` is a PTWRITE, whose time is compared."""

import pytest

from ptcap import decode
from tests.decode.listings import Scene
from tests.decode.sessions import MTC_PERIOD, NOMINAL_RATIO, PID, TSC_PER_CRYSTAL_TICK
from tests.judges import libipt

START = 1_000_000
PERIOD = TSC_PER_CRYSTAL_TICK << MTC_PERIOD
PSB = "raw:" + "0282" * 8
SYNC = f"{PSB} tsc:{START} tma:0:0 mode:0:1 fup:a psbend"
CBR = f"cbr:{2 * NOMINAL_RATIO}"


def cyc(periods):
    """The core runs at twice the rate of the TSC."""
    return f"cyc:{int(2 * PERIOD * periods)}"


def session_of(tmp_path, packets):
    scene = Scene("a: ptwrite %eax; jz a; syscall")
    return scene.session(tmp_path / "s", packets.replace("*", "ptw:0:0:0 tnt:T") + " fup:a tip_pgd")


def periods(session):
    writes = (event for event in decode.ptwrites(session) if isinstance(event, decode.Ptwrite))
    return [(write.time - START) / PERIOD for write in writes]


AS_LIBIPT = {
    "an MTC without a CYC": (
        f"{SYNC} {CBR} {cyc(1)} mtc:1 mtc:2 {cyc(1.5)} * {cyc(0.5)} mtc:3 *",
        [2.5, 3],
    ),
    "several": (f"{SYNC} {CBR} {cyc(1)} mtc:1 mtc:2 mtc:3 mtc:4 {cyc(3.25)} *", [4.25]),
    "too few cycles": (f"{SYNC} {CBR} {cyc(1)} mtc:1 mtc:2 {cyc(0.5)} *", [2]),
    "a rate from MTCs": (f"{SYNC} mtc:1 {cyc(0.5)} * {cyc(0.5)} mtc:2 {cyc(0.25)} *", [1, 2.25]),
    "from MTCs far apart": (f"{SYNC} mtc:1 mtc:2 {cyc(2)} mtc:3 {cyc(0.5)} *", [3.5]),
    "a rate from TSCs": (
        f"{SYNC} {cyc(4)} * {PSB} tsc:{START + 4 * PERIOD} mode:0:1 fup:a psbend {cyc(1)} *",
        [0, 5],
    ),
    "none from a TSC after a sleep": (
        f"{SYNC} {cyc(1)} tsc:{START + 9 * PERIOD} {cyc(1)} *",
        [9],
    ),
}


@pytest.mark.parametrize("case", AS_LIBIPT)
def test_cycles_are_timed_as_libipt_times_them(tmp_path, case):
    packets, expected = AS_LIBIPT[case]
    session = session_of(tmp_path, packets)
    assert periods(session) == expected
    assert [(time - START) / PERIOD for _, _, time in libipt.ptwrites(session)[PID]] == expected


def test_the_part_of_a_period_before_an_mtc_counts_once(tmp_path):
    """libipt does not try this, and counts it twice."""
    packets = f"{SYNC} {CBR} {cyc(1)} mtc:1 {cyc(0.25)} * mtc:2 {cyc(1.25)} * mtc:3 *"
    assert periods(session_of(tmp_path, packets)) == [1.25, 2.5, 3]


def test_no_rate_is_measured_across_an_overflow(tmp_path):
    packets = f"{SYNC} mtc:1 {cyc(0.25)} ovf fup:a mtc:2 {cyc(0.5)} *"
    assert periods(session_of(tmp_path, packets)) == [2]
