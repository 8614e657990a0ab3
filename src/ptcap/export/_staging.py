"""An export is written under a hidden name, and gets its own only when it is whole."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from ptcap.errors import OutputError
from ptcap.reader.session.layout import EXPORT_MARKER
from ptcap.reader.session.staging import (
    absent_parents,
    hand_to_sudo_user,
    hidden_beside,
    remove,
    remove_empty,
    replace,
)


@contextlib.contextmanager
def staged(output: Path, *, directory: bool, force: bool) -> Iterator[Path]:
    """An empty file or directory that becomes `output` unless the block raises."""
    _check_replaceable(output, force)
    real = Path(os.path.realpath(output))
    path, parents = hidden_beside(real), absent_parents(real)
    try:
        real.parent.mkdir(parents=True, exist_ok=True)
        if directory:
            path.mkdir()
        (path / EXPORT_MARKER if directory else path).touch()
        yield path
        hand_to_sudo_user(path, *parents)
        _check_replaceable(output, force)
        replace(path, real)
    except OSError as error:
        raise OutputError(
            f"cannot write {output}: {error.strerror or error}",
            remedy="choose another place with --output",
        ) from None
    finally:
        with contextlib.suppress(OSError):
            remove(path)
        remove_empty(parents)


def _check_replaceable(output: Path, force: bool) -> None:
    if not os.path.lexists(output):
        return
    if not (os.path.isfile(output) or os.path.isfile(output / EXPORT_MARKER)):
        raise OutputError(
            f"{output} exists, and is neither a file nor a directory that an export made",
            remedy="choose a new name with --output"
            + ("" if os.path.isdir(output) else "; `-o -` writes to standard output"),
        )
    if not force:
        remedy = "replace it with --force, or choose another name"
        raise OutputError(f"{output} exists", remedy=remedy)
