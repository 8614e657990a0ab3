"""What this machine can record, why not, and the fix."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap.capture.host.choice import choose_backend
from ptcap.capture.host.diagnosis import explain_ptrace_denial

__all__ = ["Capabilities", "Check", "capabilities", "choose_backend", "explain_ptrace_denial"]

if TYPE_CHECKING:
    from ptcap.capture.host.survey import Capabilities, Check, capabilities
else:

    def __getattr__(name: str) -> object:
        # Every recording chooses a backend; few need the probes that the survey imports.
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from ptcap.capture.host import survey

        return getattr(survey, name)
