"""The calls that ptcap makes into elfutils' libdw and libelf, as libdw.h declares them.

Distributions' copies are often absent, or too old for zstd and DWARF packages. drgn's extension
module is linked with a current one, so the library is reached through that.
"""

from __future__ import annotations

import ctypes
import importlib.util
import os
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_size_t, c_ssize_t, c_uint8, c_uint64, c_void_p

from ptcap.elf._native import link_libdw
from ptcap.errors import UnavailableError

DW_UT_COMPILE, DW_UT_SKELETON = 1, 4
_DWARF_C_READ = 0
_LOCATION, _FIRST_REGISTER = 0x02, 0x50  # DW_AT_location, and DW_OP_reg0
_NO_SUPPLEMENT = c_void_p(-1)  # keeps libdw from looking for one by itself


def _load() -> ctypes.PyDLL:
    """As a PyDLL, whose calls hold the interpreter's lock: they are short, and not thread-safe."""
    spec = importlib.util.find_spec("_drgn")
    if not spec:
        raise UnavailableError("source lines need drgn's libdw", remedy="pip install drgn")
    library = ctypes.PyDLL(spec.origin)
    link_libdw(library._handle)
    pointers = "dwarf_begin dwarf_getelf dwarf_attr dwarf_attr_integrate dwarf_formref_die"
    for name in [*pointers.split(), "dwarf_diecu", "elf_getscn"]:
        getattr(library, name).restype = c_void_p
    library.dwarf_formstring.restype = library.dwarf_filesrc.restype = c_char_p
    library.dwarf_decl_file.restype = c_char_p
    library.dwarf_ranges.restype = c_ssize_t
    library.elf_getdata.restype = ctypes.POINTER(_ElfData)
    return library


class _ElfData(ctypes.Structure):
    """The start of Elf_Data."""

    _fields_ = (("buffer", c_void_p), ("type_and_version", c_uint64), ("size", c_size_t))


_lib = _load()
_Attribute = c_uint64 * 3  # Dwarf_Attribute


class Die(ctypes.Array[c_uint64]):
    """Dwarf_Die, an entry of the tree. It is valid while its `Dwarf` lives."""

    _type_, _length_ = c_uint64, 4

    @property
    def position(self) -> int:
        """Tells it from every other entry, and grows in the order of its unit."""
        return int(self[0])

    @property
    def tag(self) -> int:
        return int(_lib.dwarf_tag(self))

    def unit(self) -> Die | None:
        unit = Die()
        return unit if _lib.dwarf_diecu(self, unit, None, None) else None

    def children(self) -> Iterator[Die]:
        child = Die()
        ended = _lib.dwarf_child(self, child)
        while not ended:
            yield Die.from_buffer_copy(child)
            ended = _lib.dwarf_siblingof(child, child)

    def ranges(self) -> list[tuple[int, int]]:
        """The addresses of its code."""
        found, start, end, place = [], c_uint64(), c_uint64(), c_ssize_t()
        results = byref(c_uint64()), byref(start), byref(end)
        while (following := _lib.dwarf_ranges(self, place, *results)) > 0:
            found.append((start.value, end.value))
            place.value = following
        return found

    def number(self, name: int) -> int | None:
        attribute, value = _Attribute(), c_uint64()
        if _lib.dwarf_attr(self, name, attribute) and not _lib.dwarf_formudata(
            attribute, byref(value)
        ):
            return value.value
        return None

    def address(self, name: int) -> int | None:
        attribute, value = _Attribute(), c_uint64()
        found = _lib.dwarf_attr(self, name, attribute)
        return value.value if found and not _lib.dwarf_formaddr(attribute, byref(value)) else None

    def text(self, name: int) -> str:
        """Its own attribute, or that of what it is an instance or the definition of."""
        attribute = _Attribute()
        found = _lib.dwarf_attr_integrate(self, name, attribute)
        return os.fsdecode((found and _lib.dwarf_formstring(attribute)) or b"")

    def reference(self, name: int) -> Die | None:
        attribute, other = _Attribute(), Die()
        found = _lib.dwarf_attr(self, name, attribute) and _lib.dwarf_formref_die(attribute, other)
        return other if found else None

    def register_at(self, address: int) -> int | None:
        """DWARF's number for the register that holds the whole of a variable there."""
        attribute, steps, count = _Attribute(), ctypes.POINTER(c_uint8)(), c_size_t()
        results = byref(steps), byref(count), c_size_t(1)
        if not _lib.dwarf_attr(self, _LOCATION, attribute):
            return None
        found = _lib.dwarf_getlocation_addr(attribute, c_uint64(address), *results)
        if found != 1 or count.value != 1 or not 0 <= steps[0] - _FIRST_REGISTER < 32:
            return None
        return int(steps[0]) - _FIRST_REGISTER

    def has(self, name: int) -> bool:
        return bool(_lib.dwarf_hasattr(self, name))

    def declaration(self) -> tuple[str, int]:
        """Its file and its line, which are empty and 0 where they are not given."""
        line = ctypes.c_int()
        _lib.dwarf_decl_line(self, byref(line))
        return os.fsdecode(_lib.dwarf_decl_file(self) or b""), line.value

    def source_file(self, number: int) -> str:
        """An entry of a unit's table of files, or the empty string."""
        files = c_void_p()
        if _lib.dwarf_getsrcfiles(self, byref(files), None):
            return ""
        return os.fsdecode(_lib.dwarf_filesrc(files, c_size_t(number), None, None) or b"")

    def split_unit(self) -> Die | None:
        """The rest of a skeleton unit. libdw opens the .dwp or .dwo file that has it."""
        rest = Die()
        _lib.dwarf_cu_info(c_void_p(self[1]), None, None, None, rest, None, None, None)
        return rest if rest.position else None


class Dwarf:
    """The DWARF of one file. One that cannot be read has no units."""

    def __init__(self, descriptor: int, supplement: Dwarf | None = None) -> None:
        """The file is mapped, so `descriptor` may be closed afterwards."""
        self._end = _lib.dwarf_end  # still within reach as the interpreter exits
        self._handle = c_void_p(_lib.dwarf_begin(descriptor, _DWARF_C_READ))
        self._supplement = supplement
        if self._handle:
            other = supplement._handle if supplement else None
            _lib.dwarf_setalt(self._handle, other or _NO_SUPPLEMENT)

    def __del__(self) -> None:
        self._end(self._handle)

    def units(self) -> Iterator[tuple[int, Die]]:
        """Each with its type."""
        unit, kind = c_void_p(), c_uint8()
        while self._handle:
            die = Die()
            if _lib.dwarf_get_units(self._handle, unit, byref(unit), None, byref(kind), die, None):
                return
            if die.position:
                yield kind.value, die

    def section(self, index: int) -> memoryview:
        """A section of DWARF, decompressed. The view is valid while this object lives."""
        elf = c_void_p(_lib.dwarf_getelf(self._handle))
        data = _lib.elf_getdata(c_void_p(_lib.elf_getscn(elf, c_size_t(index))), None)
        if not data or not data.contents.buffer:
            return memoryview(b"")
        return memoryview((c_uint8 * data.contents.size).from_address(data.contents.buffer))
