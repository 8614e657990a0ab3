"""From a recording to a session: its streams, images and JSON files."""

from typing import TYPE_CHECKING

from ptcap import lazy

__all__ = ["Origin", "SavedCode", "build_session"]

if TYPE_CHECKING:
    from ptcap.reader.build.from_capture import build_session
    from ptcap.reader.build.origin import Origin, SavedCode
else:
    lazy.export(
        __name__,
        {"reader.build.from_capture": "build_session", "reader.build.origin": "Origin SavedCode"},
    )
