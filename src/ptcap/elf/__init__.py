"""The functions of an image, by address and by name.

elf = Elf.open("/usr/bin/gzip")
for symbol in SymbolTable.of_elf(elf).find("main"):
    print(symbol.name, hex(symbol.address), elf.offset_of(symbol.address))
"""

from ptcap.elf.demangling import demangle
from ptcap.elf.file import Elf, Symbol
from ptcap.elf.symbols import SymbolTable

__all__ = ["Elf", "Symbol", "SymbolTable", "demangle"]
