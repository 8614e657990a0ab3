"""The software backend's values equal what the program prints."""

from itertools import cycle

import pytest

from ptcap.decode.call_values import CallValues
from ptcap.errors import SessionError
from ptcap.reader import load
from ptcap.reader.session.values import CutString, Pointer
from tests.capture.software.helpers import flows, patch_supervisor, record
from tests.capture.software.translator import generator
from tests.capture.values.helpers import FUNCTIONS, in_any_order, printed, program, recorded
from tests.judges import single_step
from tests.support import build

INTERRUPTER = "from tests.capture.software.translator import interrupter; interrupter.install"


def check(binary, case, *arguments, **options):
    session = record([binary, case, *arguments], values=FUNCTIONS[case], env={}, **options)
    assert (session.returncode, session.problems) == (0, [])
    rows = recorded(session, binary, FUNCTIONS[case])
    assert rows
    assert in_any_order(rows) == in_any_order(printed(session))
    return session, rows


@pytest.mark.parametrize("case", FUNCTIONS)
def test_translated(case):
    check(program("-static"), case)


@pytest.mark.parametrize("engine", ["translate", pytest.param("step", marks=pytest.mark.soak)])
def test_signals_neither_repeat_a_call_nor_lose_one(engine):
    session = record([program("-static"), "signals", "30"], values="square", engine=engine)
    count, handled = map(int, session.stdout.split())
    rows = [row[2:] for row in recorded(session, program("-static"), ["square"])]
    assert [row for row in rows if row != [[-1], 1]] == [[[n], n * n] for n in range(count)]
    assert len(rows) == count + handled


@pytest.mark.parametrize(
    "case", [pytest.param(case, marks=[pytest.mark.soak] * (case != "types")) for case in FUNCTIONS]
)
def test_stepped(case):
    check(program("-static"), case, engine="step")


@pytest.mark.parametrize("flags", [["-O0"], ["-gdwarf-4"], ["-gsplit-dwarf"]])
def test_other_builds(flags):
    check(program(*flags), "types")


def test_in_the_private_unit(monkeypatch):
    engine = "from ptcap.capture.software.translator import engine"
    patch_supervisor(monkeypatch, f"{engine}; engine.can_be_shared = lambda _: False")
    check(program("-static"), "types")


def test_the_cache_tells_hooks_apart():
    for name in ("halve", "square", "halve(int) -> void"):
        session = record([program(), "types"], values=name)
        assert len(recorded(session, program(), [name])[0]) == 4


def test_what_a_bad_pointer_gives():
    _, rows = check(program(), "bad_pointers")
    assert [type(arguments[0]) for _, _, arguments, _ in rows] == [Pointer] * 5 + [
        CutString,
        Pointer,
    ]
    assert isinstance(rows[5][3], CutString)


@pytest.mark.parametrize(
    "case", ["bad_pointers", pytest.param("tail_calls", marks=pytest.mark.soak)]
)
def test_a_thread_can_stop_anywhere(tmp_path, monkeypatch, case):
    patch_supervisor(monkeypatch, f"{INTERRUPTER}({str(tmp_path / 'stops')!r})")
    check(program("-static"), case)


@pytest.mark.parametrize("seed", range(2))
def test_hooks_change_no_register_or_flag(tmp_path, monkeypatch, seed):
    """These programs follow no ABI, and print a digest of their registers."""
    source = tmp_path / "generated.S"
    names = [f"f{number}" for number in range(generator.FUNCTIONS)]
    types = "".join(f"\n.type {name}, @function\n" for name in names)
    source.write_text(generator.program(seed, rounds=10, writable=seed % 2) + types)
    results = cycle(["str", "double"])
    specs = [f"{name}(str, double, long, long, str) -> {next(results)}" for name in names]
    binary = build(source, "-Wl,--no-warn-rwx-segments")
    with single_step.fixed_addresses():
        plain = record([binary])
        patch_supervisor(monkeypatch, f"{INTERRUPTER}({str(tmp_path / 'stops')!r})")
        hooked = record([binary], values=specs)
    assert (hooked.stdout, flows(hooked)) == (plain.stdout, flows(plain))


def test_lean_and_filtered():
    check(program(), "recursion", lean=True)
    check(program(), "recursion", filter="fibonacci")


@pytest.mark.parametrize("lean", [False, True])
def test_the_flight_recorder_keeps_the_values_of_its_window(lean):
    count = 1_000_000
    session = record([program(), "numbers", str(count)], values="square", last="16K", lean=lean)
    rows = recorded(session, program(), ["square"])
    assert len(rows) > 100
    assert [row[2:] for row in rows] == [[[n], n * n] for n in range(count - len(rows), count)]
    (file,) = session.path.glob("trace/*values")
    assert file.stat().st_size < 2 << 20


def test_the_c_library_needs_no_types():
    session = record(["cat", "/dev/null"], values=["open", "malloc"], env={"PATH": "/bin"})
    values = CallValues(session)
    tid = session.target.pid
    found = [values.at(tid, count) for count in range(len(flows(session)[0]))]
    assert (["/dev/null", 0], 3) in found


def test_damaged_values_are_not_used():
    session, _ = check(program(), "recursion")
    (file,) = session.path.glob("trace/*values")
    file.write_bytes(file.read_bytes()[:-1] + b"\xff")
    with pytest.raises(SessionError, match=file.name):
        CallValues(load(session.path)).at(session.target.pid, 0)
