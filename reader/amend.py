"""The one change that is made to a whole session."""

from __future__ import annotations

import json
from pathlib import Path

from ptcap.reader import layout
from ptcap.reader.staging import hand_to_sudo_user, hidden_beside


def note_exit(directory: Path, returncode: int | None, timed_out: bool) -> None:
    """Record how a target ended that outlived its recording."""
    manifest = layout.read_manifest(directory)
    manifest["target"] |= {"returncode": returncode, "timed_out": timed_out}
    manifest["crc32"] = layout.manifest_checksum(manifest)
    fresh = hidden_beside(directory / layout.MANIFEST)
    try:
        fresh.write_text(json.dumps(manifest, indent=1) + "\n")
        hand_to_sudo_user(fresh)
        fresh.replace(directory / layout.MANIFEST)
    finally:
        fresh.unlink(missing_ok=True)
