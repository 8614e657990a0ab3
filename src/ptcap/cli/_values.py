"""A call's arguments and result, for people and as JSON. A recorded string is only ever text."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from ptcap.reader.session.values import CutString, value_text

if TYPE_CHECKING:
    from ptcap.decode import Call, ValueCall


def values_text(call: Call | ValueCall) -> str:
    """Like `("/etc/hosts", 0) -> 3`."""
    if call.arguments is None:
        return "(not known)"
    arguments = f"({', '.join(map(value_text, call.arguments))})"
    return arguments if call.result is None else f"{arguments} -> {value_text(call.result)}"


def values_json(call: Call | ValueCall) -> dict[str, object]:
    if call.arguments is None:
        return {}
    named = [*enumerate(call.arguments), ("result", call.result)]
    return {
        "arguments": [*map(_json, call.arguments)],
        "result": _json(call.result),
        "cut_strings": [name for name, value in named if isinstance(value, CutString)],
    }


def _json(value: object) -> object:
    """JSON has no infinity and no NaN."""
    return repr(value) if isinstance(value, float) and not math.isfinite(value) else value
