"""Code whose blocks also say which inlined calls they lie in."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap.decode import _native as native
from ptcap.decode.code_regions import PAGE, id_of
from ptcap.decode.model import Function, InlinedFunction
from ptcap.decode.records import SCOPE

if TYPE_CHECKING:
    from ptcap.decode.code_regions import Region
    from ptcap.decode.image_files import ImageFile


class InlinedRegion(native.Graph):
    """The blocks of `region`, cut wherever an inlined call begins or ends."""

    def __init__(self, region: Region, file: ImageFile | None) -> None:
        super().__init__(region.offset % PAGE, region.size, region.code)
        self.names = region.names
        self.functions: dict[int, Function] = {}
        """The inlined ones met so far, by ids that are the same in every process."""
        self._region = region
        self._file = file
        self._ids: dict[str, int] = {}

    def describe(self, offset: int, /) -> native._Stretch:
        size, function, flags, *_ = self._region.describe(offset)
        address = self._file.address_of(self._region.offset + offset) if self._file else None
        if not self._file or address is None:
            return size, function, flags, b""
        calls, end = self._file.inlined_at(address)
        scopes = b""
        for call in calls:
            inlined = self._ids.get(call.name) or self._add(call.name)
            scopes += SCOPE.pack(inlined, 2 * call.copy + 2, call.entry == address)
            end = call.entry if address < call.entry < end else end
        return min(size, end - address), function, flags, scopes

    def disassemble(self, offset: int, limit: int, word_bits: int, /) -> tuple[bytes, int, int]:
        return self._region.disassemble(offset, limit, word_bits)

    def _add(self, name: str) -> int:
        image = self.names.image
        function = self._ids[name] = id_of(image.filename, image._identity, "inlined", name)
        self.functions[function] = InlinedFunction(name, image, 0, 0)
        return function
