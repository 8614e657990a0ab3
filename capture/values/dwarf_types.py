"""A function's signature, from its DWARF. What the ABI does not settle is left unknown."""

from __future__ import annotations

from ptcap.capture.target.libraries import Image
from ptcap.capture.values.recipes import FIRST_XMM, REGISTERS, Parameter, Signature
from ptcap.elf._native import function_ranges
from ptcap.elf.debug_files import DebugSearch
from ptcap.elf.libdw import Die
from ptcap.elf.units import Units

_NAME, _BYTE_SIZE, _LANGUAGE, _ORIGIN, _CONVENTION = 0x03, 0x0B, 0x13, 0x31, 0x36
_PROTOTYPED, _MEMBER_AT, _DECLARATION, _ENCODING = 0x27, 0x38, 0x3C, 0x3E
_SPECIFICATION, _TYPE, _BIT_SIZE, _ALIGNMENT, _VECTOR = 0x47, 0x49, 0x0D, 0x88, 0x2107

_ARRAY, _ENUMERATION, _PARAMETER, _MEMBER, _POINTER, _BASE = 0x01, 0x04, 0x05, 0x0D, 0x0F, 0x24
_PARAMETER_PACK = 0x4107
_REFERENCES = (0x10, 0x42)
_AGGREGATES = (0x02, 0x13, 0x17)  # a class, a structure or a union
_ALIASES = (0x16, 0x26, 0x35, 0x37, 0x47)  # typedef, const, volatile, restrict and atomic
_NOT_PLAIN = (0x1C, 0x2E, 0x33)  # a base class, a method, or Rust's variants

_C = (0x01, 0x02, 0x0C, 0x1D, 0x2C)
_CPP, _RUST = (0x04, 0x19, 0x1A, 0x21, 0x2A, 0x2B), 0x1C
_NORMAL, _BY_REFERENCE = 1, 4
_PREFIXES = {2: "u", 4: "f", 5: "i", 6: "i", 7: "u", 8: "u", 0x10: "u"}  # by encoding
_BOOLEAN = 2
_IN_REGISTERS = 16  # bytes
_DEEPEST = 32  # of types within types
_NOT_ALWAYS_PASSED = ("__in_chrg", "__vtt_parm")  # by gcc's constructors and destructors
# By DWARF's numbers, the registers that may bring an argument.
_INTEGER_SOURCES = {5: "rdi", 4: "rsi", 1: "rdx", 2: "rcx", 8: "r8", 9: "r9"}
_SOURCES = {number: REGISTERS.index(name) for number, name in _INTEGER_SOURCES.items()}
_SOURCES |= {17 + xmm: FIRST_XMM + xmm for xmm in range(8)}


def signature_at(image: Image, address: int, *, is_clone: bool = False) -> Signature | None:
    """None unless a function starts there that is known to follow the ABI, or `is_clone`."""
    search = DebugSearch(image.path)
    units = Units(debug, search) if (debug := search.line_file(image.elf)) else None
    unit = units and units.by_address.at(address)[0]
    if not (units and unit and (tree := units.tree(unit))):
        return None
    language = tree.number(_LANGUAGE)
    found = [die for start, _, die in function_ranges(tree) if start == address]
    if not found or language not in (*_C, *_CPP, _RUST):
        return None
    lineage = _lineage(Die.from_buffer_copy(found[0]))
    if any(die.number(_CONVENTION) not in (None, _NORMAL) for die in lineage):
        return None
    # The concrete copy of an inline function may leave out parameters, or reorder them.
    declared = _parameters(next((d for d in lineage if not d.has(_ORIGIN)), lineage[-1]))
    result = _type_of(lineage[0])
    if not (declared or result or lineage[-1].has(_PROTOTYPED) or _has_types(tree)):
        return None  # built with -g1
    if is_clone:
        held = {_lineage(die)[-1].position: die for die in _parameters(lineage[0])}
        located = [_located(held.get(die.position), address) for die in declared]
        return Signature(located, None)  # it may have lost its result, and DWARF would not say
    is_rust = language == _RUST
    parameters = [_parameter(die, is_rust) for die in declared]
    if language in _C and not any(die.has(_PROTOTYPED) for die in lineage):
        parameters = [Parameter.of("f64") if p and p.type == "f32" else p for p in parameters]
    if not result or (name := _scalar(result)) or result.tag == _BASE:
        return Signature(parameters, name if result else None)
    if not is_rust and (result.number(_BYTE_SIZE) or 0) > _IN_REGISTERS:
        return Signature(parameters, None, returns_in_memory=True)
    is_known = not is_rust and _leaves(result, 0, 0) is not None
    return Signature(parameters if is_known else [None] * len(parameters), None)


def _lineage(die: Die) -> list[Die]:
    """It, and what it is an instance or the definition of."""
    found = [die]
    while len(found) < _DEEPEST and (
        older := found[-1].reference(_ORIGIN) or found[-1].reference(_SPECIFICATION)
    ):
        found.append(older)
    return found


def _has_types(unit: Die) -> bool:
    return any(die.tag == _BASE for die in unit.children())


def _parameters(function: Die) -> list[Die]:
    members = (
        die
        for child in function.children()
        for die in (child.children() if child.tag == _PARAMETER_PACK else [child])
    )
    return [die for die in members if die.tag == _PARAMETER]


def _type_of(die: Die) -> Die | None:
    """Without its aliases. None is void."""
    found = next(filter(None, (older.reference(_TYPE) for older in _lineage(die))), None)
    for _ in range(_DEEPEST):
        if not found or found.tag not in _ALIASES:
            break
        found = found.reference(_TYPE)
    return found


def _scalar(kind: Die) -> str | None:
    if kind.tag == _POINTER:
        target = _type_of(kind)
        is_text = target and target.text(_NAME) == "char" and target.number(_BYTE_SIZE) == 1
        return "str" if is_text else "ptr"
    if kind.tag in _REFERENCES:
        return "ptr"
    if kind.tag == _ENUMERATION and not kind.has(_ENCODING):
        kind = _type_of(kind) or kind
    size, encoding = kind.number(_BYTE_SIZE) or 0, kind.number(_ENCODING)
    if kind.tag not in (_BASE, _ENUMERATION) or not (prefix := _PREFIXES.get(encoding or 0)):
        return None
    if size not in ((4, 8) if prefix == "f" else (1, 2, 4, 8)):
        return None
    return "bool" if (encoding, size) == (_BOOLEAN, 1) else f"{prefix}{8 * size}"


def _parameter(die: Die, is_rust: bool) -> Parameter | None:
    if not (kind := _type_of(die)) or die.text(_NAME) in _NOT_ALWAYS_PASSED:
        return None
    if name := _scalar(kind):
        return Parameter.of(name)
    if kind.number(_CONVENTION) == _BY_REFERENCE:
        return Parameter("ptr")
    if is_rust or not (leaves := _leaves(kind, 0, 0)):
        return None
    words = -(-(kind.number(_BYTE_SIZE) or 0) // 8)
    if 8 * words > _IN_REGISTERS:
        return Parameter(None, 0, 0, words)
    integers = len({offset // 8 for offset, is_float in leaves if not is_float})
    return Parameter(None, integers, words - integers, words)


def _located(die: Die | None, address: int) -> Parameter:
    """A clone's parameter, which may have been moved, made a constant, or taken apart."""
    kind, register = (_type_of(die), die.register_at(address)) if die else (None, None)
    source = None if register is None else _SOURCES.get(register)
    name = _scalar(kind) if kind and source is not None else None
    return Parameter(name, source=source or 0)


def _leaves(kind: Die | None, offset: int, depth: int) -> list[tuple[int, bool]] | None:
    """Where a plain structure has its scalars, and which are floating point. None for any other."""
    if not kind or depth > _DEEPEST or kind.has(_ALIGNMENT) or kind.has(_DECLARATION):
        return None
    if name := _scalar(kind):
        is_packed = offset % (kind.number(_BYTE_SIZE) or 8)
        return None if is_packed else [(offset, name.startswith("f"))]
    if kind.tag not in _AGGREGATES:
        return None
    found = []
    for member in kind.children():
        if member.tag in _NOT_PLAIN or member.has(_BIT_SIZE) or member.has(_ALIGNMENT):
            return None
        if member.tag == _MEMBER and not member.has(_DECLARATION):
            inner = _type_of(member)
            is_large = not depth and (kind.number(_BYTE_SIZE) or 0) > _IN_REGISTERS
            if is_large and inner and inner.tag == _ARRAY and not inner.has(_VECTOR):
                inner = _type_of(inner)  # only their alignment matters
            place = offset + (member.number(_MEMBER_AT) or 0)
            if (leaves := _leaves(inner, place, depth + 1)) is None:
                return None
            found += leaves
    return found
