"""The one change that is made to a whole session."""

from __future__ import annotations

from pathlib import Path

from ptcap.reader.session import layout
from ptcap.reader.session.staging import hand_to_sudo_user, hidden_beside


def note_exit(directory: Path, returncode: int | None, timed_out: bool) -> None:
    """Record how a target ended that outlived its recording."""
    manifest = layout.read_manifest(directory)
    manifest["target"] |= {"returncode": returncode, "timed_out": timed_out}
    fresh = hidden_beside(directory / layout.MANIFEST)
    try:
        layout.write_manifest(fresh, manifest)
        hand_to_sudo_user(fresh)
        fresh.replace(directory / layout.MANIFEST)
    finally:
        fresh.unlink(missing_ok=True)
