"""What an ELF file says of its code: segments, functions, source lines and inlined calls.

elf = Elf.open("/usr/bin/gzip")
for symbol in SymbolTable.of_elf(elf).find("main"):
    print(symbol.name, hex(symbol.address), elf.offset_of(symbol.address))
"""

from typing import TYPE_CHECKING

from ptcap import lazy

__all__ = ["Elf", "Symbol", "SymbolTable", "demangle"]

if TYPE_CHECKING:
    from ptcap.elf.demangling import demangle
    from ptcap.elf.file import Elf, Symbol
    from ptcap.elf.symbols import SymbolTable
else:
    lazy.export(
        __name__,
        {"elf.demangling": "demangle", "elf.file": "Elf Symbol", "elf.symbols": "SymbolTable"},
    )
