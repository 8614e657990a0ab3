from ptcap.capture.software.translator.unit import Code, Tables

# native/layout.h explains these.
SLOT_FLAGS: int
SLOT_R10: int
SLOT_R11: int
RCX_IN_R11: int
SLOT_TRAP: int
SLOT_OLD_MASK: int
SLOT_INDEX: int
SLOT_TARGET: int
SLOT_WORD: int
SLOT_NUMBER: int
SLOT_CALLED: int
SLOT_IN_KERNEL: int
LOG_END: int
SLOTS_SIZE: int
HOME_GATES: int
HOME_DATA: int
HOME_PRIVATE: int
HOME_GUARD_COUNT: int
HOME_SCRATCH: int
HOME_GUARDS: int
HOME_DIRECTORY: int
HOME_AWAITED: int
AWAITED_SIZE: int
HOME_TABLE: int
HOME_SIZE: int
MOST_GUARDS: int
MOST_BINDINGS: int
UNIT_NEGATED: int
UNIT_BUCKETS: int
TRAP_SIGNAL: int
LARGEST_TRANSLATION: int
COUNTING_BITMAP: int
COUNTING_CODE: int

# The code of native/routines.s, and the offsets of its labels.
ROUTINES: bytes
ROUTINES_SYSTEM_CALL: int
ROUTINES_TRAP: int
ROUTINES_SAVED: int
ROUTINES_BLOCKED: int
ROUTINES_SENT: int
ROUTINES_MAP: int

def cpu_features() -> bytes:
    """CPUID's feature bits."""

def translate(
    unit: Tables,
    code: Code,
    ip: int,
    needs_landing: bool,
    budget: int,
    covered: bytes = ...,
    is_checked: bool = ...,
    /,
) -> list[tuple[int, bool]]:
    """Translate the block at `ip`, if it can be, and others near it, up to `budget` in all.

    Returns the likely addresses outside `code`, each with whether it needs a landing.
    The last two are for a counting unit, as in native/counting.h.
    """

def find(unit: Tables, ip: int, needs_landing: bool, /) -> int:
    """The offset of a block's translation, or 0 if it or the landing that it needs is missing."""

def retire(unit: Tables, start: int, end: int, /) -> None:
    """Let no thread enter the blocks that start in a range. Those inside them leave as usual."""

def locate(unit: Tables, offset: int, /) -> tuple[int, int, int, int, int, int, bytes]:
    """The fields of recovery.py's `Point`, in the unit's own addresses."""

def locate_in_routines(offset: int, /) -> tuple[int, int, int]:
    """The first three of them."""
