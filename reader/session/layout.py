"""The files of a session, and its JSON, which is read without being trusted."""

from __future__ import annotations

import errno
import json
import os
import re
import stat
from functools import cache
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, TypeVar, get_args, get_origin, get_type_hints

from ptcap.errors import MORE_MEMORY, SessionError

FORMAT = 1
MANIFEST = "session.json"
MAPS = "maps.json"
TASKS = "tasks.json"
PROCESSES = "processes.json"
SIDEBAND = "sideband.data"
PERF_DATA = "perf.data"
IMAGES = "images"
DEBUG = "debug"
TRACE = "trace"
CORES = "cores"
POINTERS = ".sp"  # the suffix of a stream's stack pointers
VALUES = ".values"  # and of a thread's arguments and results
PACKED_VALUES = ".packed-values"
BESIDE = (POINTERS, VALUES, PACKED_VALUES)
WATCHED = "values.json"
EXPORTED = "ptcap.json"  # in an export that `extract` takes back
EXPORT_MARKER = ".ptcap-export"  # in each directory that an export made
KCORE = "images/kcore"
KALLSYMS = "images/kallsyms"
KERNEL_FILES = (KCORE, KALLSYMS, "images/modules")

MAX_JSON = 2 << 30
LEADS_OUT = "is a link that leads out of the session"
RESTORE = "copy the session again, or record again"

Row = TypeVar("Row", bound=tuple[Any, ...])
# Every other number is a u64.
_LIMITS = dict.fromkeys(("prot", "flags", "pmu_type"), range(1 << 32)) | dict.fromkeys(
    ("pid", "tid", "ppid", "ptid", "other_pid", "other_tid", "cpu", "returncode", "code"),
    range(-(1 << 31), 1 << 31),
)
_NOT_BYTES = re.compile("[\ud800-\udc7f\udd00-\udfff]")  # surrogates that os.fsdecode never gives


class ExportedPiece(NamedTuple):
    """Where an export has a stretch of one of the streams."""

    stream: int
    cpu: int | None
    tid: int | None
    pid: int | None
    file: str
    offset: int
    size: int
    kind: str
    reference: int


def debug_prefix(image: str) -> str:
    """How the names of an image's debug files start."""
    return f"{DEBUG}/{image.rpartition('/')[2]}."


def damaged(path: Path, fault: str) -> SessionError:
    return SessionError(f"{path} is damaged: {fault}", remedy=RESTORE)


def unreadable(path: Path, error: OSError) -> SessionError:
    remedy = MORE_MEMORY if error.errno == errno.ENOMEM else RESTORE
    return SessionError(f"cannot read {path}: {error.strerror}", remedy=remedy)


def inside(directory: Path, name: str) -> Path:
    """The path of a session's file. A session may be anyone's, so no link may lead out of it."""
    step = name
    while step:
        if os.path.islink(f"{directory}/{step}") and not _resolves_within(
            directory / name, directory
        ):
            raise damaged(directory, f"{name} {LEADS_OUT}")
        step = step.rpartition("/")[0]
    return directory / name


def _resolves_within(path: Path, directory: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(directory))


def require_file(path: Path) -> int:
    """The size of one of a session's files, which must be a regular one."""
    try:
        status = os.stat(path)
    except OSError as error:
        raise unreadable(path, error) from None
    if not stat.S_ISREG(status.st_mode):
        raise damaged(path, "it is not a regular file")
    return status.st_size


def read_json(path: Path) -> object:
    if require_file(path) > MAX_JSON:
        raise damaged(path, "it is larger than 2 GiB")
    try:
        return json.loads(path.read_bytes())
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"it is not JSON ({error})") from None


def read_manifest(directory: Path) -> dict[str, Any]:
    """A session.json of any format."""
    path = directory / MANIFEST
    if os.path.isfile(directory) or os.path.isfile(directory / "data"):
        raise SessionError(
            f"{directory} is not a session directory",
            remedy="if it is a perf.data or a trace, make a session of it with `ptcap extract`",
        )
    if not os.path.lexists(path):
        fault = f"has no {MANIFEST}" if os.path.lexists(directory) else "does not exist"
        if os.path.isdir(directory) and not os.access(directory, os.X_OK):
            fault = "may not be read by this user"
        raise SessionError(
            f"{directory} {fault}", remedy="name a directory made by `ptcap run` or `ptcap extract`"
        )
    manifest = read_json(inside(directory, MANIFEST))
    if not isinstance(manifest, dict) or type(manifest.get("format")) is not int:
        raise damaged(path, "it does not give its format")
    return manifest


def manifest_checksum(manifest: dict[str, Any]) -> int:
    """The CRC-32 of everything in session.json but that checksum, however it is laid out."""
    import zlib

    content = {key: value for key, value in manifest.items() if key != "crc32"}
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def write_manifest(path: Path, manifest: dict[str, Any]) -> None:
    """Write a new session.json with its checksum, and with a line for each item of a list."""
    entries = []
    for key, value in (manifest | {"crc32": manifest_checksum(manifest)}).items():
        if isinstance(value, list) and value:
            text = "[\n  " + ",\n  ".join(map(json.dumps, value)) + "\n ]"
        else:
            text = json.dumps(value)
        entries.append(f" {json.dumps(key)}: {text}")
    with path.open("x", encoding="ascii") as file:
        file.write("{\n" + ",\n".join(entries) + "\n}\n")


def check_name(name: str, source: Path) -> str:
    """`name`, if it is the name of a file within the session."""
    if not name.isprintable() or not set(name.split("/")).isdisjoint(("", ".", "..")):
        raise damaged(source, f"{name!r} is not a path within the session")
    return name


def rows(cls: type[Row], entries: object, source: Path) -> list[Row]:
    """A JSON list of objects as named tuples. Values are checked, and unknown keys ignored."""
    if not isinstance(entries, list) or not set(map(type, entries)) <= {dict}:
        raise damaged(source, f"a list of {cls.__name__.strip('_')} objects is something else")
    columns = []
    for field, expected in _field_types(cls).items():
        default = cls._field_defaults.get(field)  # type: ignore[attr-defined]
        column = [entry.get(field, default) for entry in entries]
        limits = _LIMITS.get(field, range(1 << 64))
        if not _all_are(column, expected, limits):
            wrong = next(value for value in column if not _all_are([value], expected, limits))
            name = expected.__name__ if type(expected) is type else expected
            raise damaged(source, f"`{field}` ({name}) cannot be {json.dumps(wrong)[:40]}")
        columns.append(column)
    return [tuple.__new__(cls, values) for values in zip(*columns, strict=True)]


_field_types = cache(get_type_hints)


def _all_are(values: list[Any], expected: Any, limits: range) -> bool:
    allowed = set()
    for option in get_args(expected) if isinstance(expected, UnionType) else [expected]:
        if get_origin(option) is list:
            items = [item for value in values if type(value) is list for item in value]
            if (item_type := get_args(option)[0]) is not object and not _all_are(
                items, item_type, limits
            ):
                return False
        allowed.add(str if option is Path else get_origin(option) or option)
    if not set(map(type, values)) <= allowed:
        return False
    present = [value for value in values if value] if allowed & {int, str} else []
    if str in allowed:
        return all(text.isascii() or not _NOT_BYTES.search(text) for text in set(present))
    return not present or (min(present) in limits and max(present) in limits)
