"""Code whose blocks also say which inlined calls they lie in."""

from __future__ import annotations

import hashlib
import os
from typing import TYPE_CHECKING

from ptcap.decode import _native as native
from ptcap.decode import x86
from ptcap.decode.model import Function, InlinedFunction
from ptcap.decode.records import SCOPE

if TYPE_CHECKING:
    from ptcap.decode.code_regions import Region
    from ptcap.decode.image_files import ImageFile


class InlinedRegion(native.Graph):
    """The blocks of `region`, cut wherever an inlined call begins or ends."""

    def __init__(self, region: Region, file: ImageFile | None) -> None:
        super().__init__(region.size)
        self.names = region.names
        self.functions: dict[int, Function] = {}
        """The inlined ones met so far, by ids that are the same in every process."""
        self._region = region
        self._file = file
        self._ids: dict[str, int] = {}

    def disassemble(self, offset: int, word_bits: int, /) -> native._Block:
        region, file = self._region, self._file
        block = region.disassemble(offset, word_bits)
        address = file.address_of(region.offset + offset) if file else None
        if not file or address is None or not block[0]:
            return *block[:5], b""
        calls, end = file.inlined_at(address)
        scopes = b""
        for call in calls:
            function = self._ids.get(call.name) or self._add(call.name)
            scopes += SCOPE.pack(function, 2 * call.copy + 2, call.entry == address)
            end = call.entry if address < call.entry < end else end
        if end - address <= sum(block[0][:-1]):
            code = region.code[offset : offset + end - address + x86.LONGEST_INSTRUCTION]
            lengths, ending, _ = x86.scan_block(code, end - address, word_bits)
            return lengths, ending, 0, block[3], block[4], scopes
        return *block[:5], scopes

    def _add(self, name: str) -> int:
        image = self.names.image
        source = os.fsencode(f"{image.filename} {image._identity} {name}")
        digest = hashlib.blake2b(source, digest_size=8).digest()
        function = self._ids[name] = int.from_bytes(digest, "little") | 1
        self.functions[function] = InlinedFunction(name, image, 0, 0)
        return function
