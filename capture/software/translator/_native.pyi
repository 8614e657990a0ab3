from ptcap.capture.software.translator.code_cache import Source, Workspace

def configure(templates: list[tuple[object, ...]], kinds: bytes, trap: int, table: int, /) -> None:
    """Set the templates, the kind of each of iced's codes, and two offsets of the layout."""

def start(workspace: Workspace, /) -> None:
    """Add the piece to which an empty lookup table leads."""

def translate(
    workspace: Workspace, source: Source, ip: int, budget: int, beyond: list[int], /
) -> int:
    """Translate the block at `ip`, if it can be, and others near it, up to `budget` in all.

    Returns the new end of the cache. Likely addresses outside `source` are added to `beyond`.
    """

def add_landing(workspace: Workspace, ip: int, /) -> int:
    """Let indirect branches reach `ip` with no trap. Returns the new end of the cache."""
