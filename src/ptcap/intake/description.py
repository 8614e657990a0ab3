"""The JSON that describes a bundle, read without being trusted."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from ptcap.errors import FormatError
from ptcap.reader.files import open_regular, view_of

LARGEST = 256 << 20
_SCHEMA = "compare it with lldb's `trace schema intel-pt`"


class Entry:
    """An object, which knows its place so that errors can name it."""

    def __init__(self, fields: Any, source: Path, place: str = "") -> None:
        self.folder, self._source, self._place = source.parent, source, place
        if not isinstance(fields, dict):
            raise self.fault("is not an object")
        self.fields: dict[str, Any] = fields

    @classmethod
    def load(cls, path: Path) -> Entry:
        try:
            with open_regular(path) as file:
                if os.fstat(file.fileno()).st_size > LARGEST:
                    raise ValueError("it is larger than 256 MiB")
                return cls(json.loads(file.readall()), path)
        except (OSError, ValueError, RecursionError) as error:
            raise FormatError(f"cannot read {path} as JSON: {error}", remedy=_SCHEMA) from None

    def fault(self, what: str) -> FormatError:
        where = f"in {self._source}, {self._place}" if self._place else self._source
        return FormatError(f"{where} {what}", remedy=_SCHEMA)

    def entry(self, key: str) -> Entry | None:
        value = self.fields.get(key)
        return None if value is None else Entry(value, self._source, self._within(key))

    def entries(self, key: str) -> list[Entry]:
        values = self.fields.get(key) or []
        if not isinstance(values, list):
            raise self._wrong(key, "a list")
        return [Entry(v, self._source, f"{self._within(key)}[{n}]") for n, v in enumerate(values)]

    def number(self, key: str, *, bits: int = 64, default: int | None = None) -> int:
        """lldb takes a string too, in decimal or in hex."""
        value = self.fields.get(key)
        value = default if value is None else value
        with contextlib.suppress(ValueError):
            value = int(value, 0) if isinstance(value, str) else value
        if type(value) is not int or not 0 <= value < 1 << bits:
            raise self._wrong(key, f"a number of {bits} bits")
        return value

    def text(self, key: str, *, default: str | None = None) -> str:
        value = self.fields.get(key)
        value = default if value is None else value
        with contextlib.suppress(UnicodeError):
            if isinstance(value, str) and b"\0" not in os.fsencode(value):
                return value
        raise self._wrong(key, "a string")

    def path(self, key: str) -> Path:
        return (self.folder / self.text(key)).absolute()

    def data(self, key: str) -> memoryview:
        try:
            with open_regular(self.path(key)) as file:
                return view_of(file.fileno())
        except OSError as error:
            raise FormatError(
                f"cannot read {self.path(key)}, which {self._source} names: {error.strerror}",
                remedy="copy the whole bundle",
            ) from None

    def _within(self, key: str) -> str:
        return f"{self._place}.{key}".removeprefix(".")

    def _wrong(self, key: str, wanted: str) -> FormatError:
        if key not in self.fields:
            return self.fault(f"lacks {key}")
        return self.fault(f"has {json.dumps(self.fields[key])[:40]} as its {key}, not {wanted}")
