"""The changes that are made to a whole session."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ptcap.errors import OutputError
from ptcap.reader.files import NewFile, blocks_of, open_regular
from ptcap.reader.problems import Problem
from ptcap.reader.session import layout
from ptcap.reader.session.staging import hand_to_sudo_user, hidden_beside


def note_exit(directory: Path, returncode: int | None, timed_out: bool) -> None:
    """Record how a target ended that outlived its recording."""
    manifest = layout.read_manifest(directory)
    manifest["target"] |= {"returncode": returncode, "timed_out": timed_out}
    _replace_manifest(directory, manifest)


def add_problems(directory: Path, problems: Sequence[Problem]) -> None:
    """Add some that only decoding shows. None of them is a loss."""
    manifest = layout.read_manifest(directory)
    manifest["problems"] += [problem.to_json() for problem in problems]
    _replace_manifest(directory, manifest)


def add_debug_files(directory: Path, sources: Mapping[str, Path]) -> None:
    """Copy files into the session, under these names."""
    manifest, folder = layout.read_manifest(directory), layout.inside(directory, layout.DEBUG)
    if manifest.get("crc32") != layout.manifest_checksum(manifest):  # a new one would hide that
        raise layout.damaged(directory / layout.MANIFEST, "it does not match its checksum")
    for name, source in sources.items():
        fresh = hidden_beside(folder / Path(name).name)
        try:
            folder.mkdir(exist_ok=True)
            mode = source.stat().st_mode & 0o666 | 0o600
            with open_regular(source) as file, NewFile(fresh, mode) as copy:
                for block in blocks_of(file.fileno()):
                    copy.write(block)
            hand_to_sudo_user(fresh, folder)
            fresh.replace(folder / Path(name).name)
            others = [entry for entry in manifest["files"] if entry["file"] != name]
            manifest["files"] = [*others, {"file": name, **copy.checksum._asdict()}]
            _replace_manifest(directory, manifest)
        except OSError as error:
            remedy = "free some space, or work on a copy of the session that you may write to"
            raise OutputError(f"cannot add {source}: {error.strerror}", remedy=remedy) from None
        finally:
            if folder.is_dir():
                fresh.unlink(missing_ok=True)


def _replace_manifest(directory: Path, manifest: dict[str, Any]) -> None:
    fresh = hidden_beside(directory / layout.MANIFEST)
    try:
        layout.write_manifest(fresh, manifest)
        hand_to_sudo_user(fresh)
        fresh.replace(directory / layout.MANIFEST)
    finally:
        fresh.unlink(missing_ok=True)
