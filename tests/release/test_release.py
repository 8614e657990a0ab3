"""What a release made public keeps working. `scripts/list-public` wrote each list."""

from pathlib import Path

import pytest

from tests.release import surface
from tests.support import build, tool

RELEASES = sorted(Path(__file__).parent.glob("*.txt"))


@pytest.fixture(scope="module")
def current(tmp_path_factory):
    tool("gcc")
    return surface.facts(tmp_path_factory.mktemp("surface"))


def test_nothing_that_was_released_is_gone(current):
    assert RELEASES
    for release in RELEASES:
        broken = surface.broken(set(release.read_text().splitlines()), current)
        assert not broken, "\n".join([f"since {release.stem}:", *broken])


def test_a_parameter_may_gain_a_default_but_not_lose_one():
    optional, required = {"f()", "f() takes x"}, {"f()", "f() takes x", "f() needs x"}
    assert surface.broken(required, optional | {"g()", "g() needs y"}) == []
    assert surface.broken(optional, required) == ["new: f() needs x"]
    assert surface.broken(optional, {"f()"}) == ["gone: f() takes x"]


def test_the_example_of_decode_symbols():
    from ptcap.decode.symbols import Elf, SymbolTable

    elf = Elf.open(build("decode/parser.c"))
    (symbol,) = SymbolTable.of_elf(elf).find("main")
    assert elf.address_of(elf.offset_of(symbol.address)) == symbol.address
