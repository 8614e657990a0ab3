"""What this machine can record, why not, and the fix."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap import lazy
from ptcap.capture.host.backend_choice import choose_backend
from ptcap.capture.host.diagnosis import explain_ptrace_denial

__all__ = ["Capabilities", "Check", "capabilities", "choose_backend", "explain_ptrace_denial"]

if TYPE_CHECKING:
    from ptcap.capture.host.survey import Capabilities, Check, capabilities
else:
    lazy.export(__name__, {"capture.host.survey": "Capabilities Check capabilities"})
