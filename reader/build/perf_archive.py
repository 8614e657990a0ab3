"""Taking images from the tarball that `perf archive` makes."""

from __future__ import annotations

import contextlib
import lzma
import re
import tarfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path

from ptcap.errors import FormatError
from ptcap.reader.files import BLOCK, open_regular
from ptcap.reader.perfdata.byte_source import check_expansion

# PATH/BUILD-ID/elf, or PATH/BUILD-ID before perf 4.8. The links in .build-id/ are not needed.
_IMAGE = re.compile(r"(?:.*/)?([0-9a-f]{16,40})(?:/elf|/vdso)?", re.DOTALL)
_REMEDY = "make it again with `perf archive`, on the machine that recorded"


def check_archive(archive: Path) -> None:
    """Raise FormatError unless this starts as a tarball does."""
    with _opened(archive):
        pass


def unpack_archive(archive: Path, build_ids: Collection[str], cache: Path) -> None:
    """Put the files with these build-ids into `cache`, under names that are ours alone."""
    with _opened(archive) as tar:
        packed = archive.stat().st_size
        while member := tar.next():
            check_expansion(packed, member.offset_data + member.size, member.offset, _REMEDY)
            tar.members.clear()  # type: ignore[attr-defined]
            match = _IMAGE.fullmatch(member.name)
            if not (match and match[1] in build_ids and member.isfile()):
                continue
            copy = cache / ".build-id" / match[1][:2] / match[1][2:]
            copy.parent.mkdir(parents=True, exist_ok=True)
            content = tar.extractfile(member)
            with copy.open("wb") as output:
                while content and (block := content.read(BLOCK)):
                    output.write(block)


@contextlib.contextmanager
def _opened(archive: Path) -> Iterator[tarfile.TarFile]:
    try:
        with open_regular(archive) as file, tarfile.open(fileobj=file, mode="r:*") as tar:
            yield tar
    except (tarfile.TarError, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        cause = str(getattr(error, "strerror", None) or error).splitlines()[0].rstrip(":")
        raise FormatError(f"cannot read the archive {archive}: {cause}", remedy=_REMEDY) from None
