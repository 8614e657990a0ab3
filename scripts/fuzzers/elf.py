"""Any bytes as an ELF file give functions and lines, or one of ptcap's errors."""

import contextlib

import ptcap
from ptcap.elf import Elf, SymbolTable, demangle, source_lines
from ptcap.elf.file import build_id_of, loaded_segments
from ptcap.elf.inlined_calls import InlinedCalls
from ptcap.elf.units import Units
from tests.support import build

LONGEST = 16384


def seeds():
    yield build("decode/parser.c", "-Wl,-z,noseparate-code,-z,norelro").read_bytes()


def run(data):
    build_id_of(data)
    loaded_segments(data)
    with contextlib.suppress(ptcap.FormatError):
        elf = Elf(data)
        table, lines = SymbolTable.of_elf(elf), source_lines.LineTable(units := Units(elf))
        for symbol in table.symbols[:20]:
            assert table.at(symbol.address) == symbol
            table.find(demangle(symbol.name))
            lines.at(symbol.address)
            InlinedCalls(units).at(symbol.address)
