"""The functions of an image, by address and by name. Their code is in `ptcap.elf`."""

from ptcap.elf import Elf, Symbol, SymbolTable, demangle

__all__ = ["Elf", "Symbol", "SymbolTable", "demangle"]
