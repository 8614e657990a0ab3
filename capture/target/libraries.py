"""The files that hold a program's code: found before it starts, or in its running process."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from typing import NamedTuple

from ptcap.capture.target import procfs
from ptcap.elf import Elf
from ptcap.errors import FormatError, UsageError

Environment = Mapping[bytes, bytes]

_PT_INTERP = 3
_MOST_INTERPRETERS = 8
_PATIENCE = 60  # seconds
_LISTED = re.compile(rb"^\t(?:.*? => )?(.*/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)


class Image(NamedTuple):
    path: str  # as /proc/PID/maps names it
    elf: Elf
    inode: int

    @classmethod
    def open(cls, path: str) -> Image:
        """Raises OSError or FormatError."""
        return cls(os.path.realpath(path), Elf.open(path), os.stat(path).st_ino)


def images_at_start(executable: str, env: Environment, cwd: str) -> list[Image]:
    """The program (for a script, its interpreter), then its libraries in the loader's order."""
    path = _program_behind(os.path.join(cwd, executable), env, cwd)
    try:
        program = Image.open(path)
    except (OSError, FormatError) as error:
        cause = error.strerror if isinstance(error, OSError) else "it is not an ELF file"
        raise UsageError(
            f"cannot read the symbols of {path}: {cause}",
            remedy="--trigger, --filter and --values need a readable ELF program",
        ) from None
    images = {program.path: program}
    for library in _list_libraries(program, env, cwd):
        with contextlib.suppress(OSError, FormatError):
            image = Image.open(os.path.join(cwd, library))
            images.setdefault(image.path, image)
    return list(images.values())


def images_of_process(pid: int) -> list[Image]:
    """The program, then its libraries, newest last and the loader after them."""
    images: dict[bytes, Image] = {}
    for area in reversed(procfs.executable_areas(pid)):
        if area.is_file and area.name not in images and (image := _open_area(pid, area)):
            images[area.name] = image
    program = os.stat(f"/proc/{pid}/exe").st_ino
    return sorted(
        images.values(),
        key=lambda image: (image.inode != program, os.path.basename(image.path).startswith("ld-")),
    )


def interpreter_of(elf: Elf) -> str | None:
    """The path of the dynamic loader that a program asks for."""
    for header in elf.program_headers:
        if header.type == _PT_INTERP:
            name = elf.data[header.offset : header.offset + header.filesz]
            return os.fsdecode(name.partition(b"\0")[0])
    return None


def _open_area(pid: int, area: procfs.Area) -> Image | None:
    descriptor = procfs.open_area(pid, area)
    if descriptor is None:
        return None
    try:
        return Image(os.fsdecode(area.name), Elf.open(f"/proc/self/fd/{descriptor}"), area.inode)
    except (OSError, FormatError):
        return None
    finally:
        os.close(descriptor)


def _program_behind(path: str, env: Environment, cwd: str) -> str:
    """Follow #! lines, also through `env`, to the program that will do the work."""
    for _ in range(_MOST_INTERPRETERS):
        try:
            with open(path, "rb") as file:
                line = file.readline(256)
        except OSError:
            break
        if not line.startswith(b"#!"):
            return path if line.startswith(b"\x7fELF") or b"\0" in line else "/bin/sh"
        interpreter, *words = os.fsdecode(line[2:]).split() or ["/bin/sh"]
        path = os.path.join(cwd, interpreter)
        names = [word for word in words if not word.startswith("-") and "=" not in word]
        if os.path.basename(interpreter) == "env" and names:
            folders = os.fsdecode(env.get(b"PATH", os.defpath.encode())).split(":")
            search = ":".join(os.path.join(cwd, folder) for folder in folders)
            path = shutil.which(names[0], path=search) or path
    return path


def _list_libraries(program: Image, env: Environment, cwd: str) -> list[str]:
    """Ask the program's own loader. It maps the libraries, and runs none of their code."""
    loader = interpreter_of(program.elf)
    if not loader:
        return []
    try:
        listing = subprocess.run(
            [loader, "--list", program.path],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env={name: value for name, value in env.items() if not name.startswith(b"LD_DEBUG")},
            cwd=cwd,
            timeout=_PATIENCE,
            check=False,
        ).stdout
    except (OSError, subprocess.TimeoutExpired):
        listing = b""
    return [*map(os.fsdecode, _LISTED.findall(listing)), loader]
