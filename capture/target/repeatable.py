"""--repeatable: starts a command at the same addresses and with the same environment every time.

The loader reads the name of every variable, and string functions take more or fewer steps with
the length and the alignment of their strings. So all that lies at the top of the stack is fixed.
"""

import contextlib
import os
from collections.abc import Iterator

from ptcap.errors import UnavailableError

KEEP = b"PTCAP_KEEP_ENV"
PADDING = b"PTCAP_PADDING"
STRINGS_UNIT = 16 << 10
PATH_UNIT = 256

_ADDR_NO_RANDOMIZE = 0x40000
_QUERY = 0xFFFFFFFF
# Those that choose which code runs.
_KEPT = (b"PATH", b"HOME", b"TMPDIR", b"TZ", b"LANG", b"GLIBC_TUNABLES")
_KEPT_PREFIXES = (b"LC_", b"LD_", b"MALLOC_", b"PYTHON")
_SEEDS = {b"PYTHONHASHSEED": b"0", b"PERL_HASH_SEED": b"0"}


@contextlib.contextmanager
def fixed_addresses() -> Iterator[None]:
    """For the children that are forked meanwhile, and theirs."""
    import ctypes

    personality = ctypes.CDLL(None, use_errno=True).personality
    before = personality(ctypes.c_ulong(_QUERY))
    if before < 0 or personality(ctypes.c_ulong(before | _ADDR_NO_RANDOMIZE)) < 0:
        raise UnavailableError(
            "--repeatable cannot switch off address randomisation "
            f"(personality: {os.strerror(ctypes.get_errno())})",
            remedy="a container's seccomp profile must allow personality(ADDR_NO_RANDOMIZE)",
        )
    try:
        yield
    finally:
        personality(ctypes.c_ulong(before))


def fixed_addresses_if_allowed() -> contextlib.ExitStack:
    """A program's path can depend on its addresses, which should be the same after a restart."""
    stack = contextlib.ExitStack()
    with contextlib.suppress(UnavailableError):
        stack.enter_context(fixed_addresses())
    return stack


def padded_path(path: str) -> str:
    """The same file, by a name whose length does not depend on its folder's."""
    if os.path.dirname(path) in ("", "."):
        return path
    start = "/" if os.path.isabs(path) else "./"
    size = len(os.fsencode(start + path))
    return start + "/" * (-size % PATH_UNIT) + path


def environment(given: dict[bytes, bytes], path: str, argv: list[str]) -> dict[bytes, bytes]:
    """Padded, so that with the file's name and the arguments it has a round size."""
    named = {*_KEPT, *given.get(KEEP, b"").split(b",")}
    kept = {
        name: value
        for name, value in given.items()
        if name in named or name.startswith(_KEPT_PREFIXES)
    }
    variables = dict(sorted((_SEEDS | kept).items())) | {PADDING: b""}
    size = sum(len(name) + len(value) + 2 for name, value in variables.items())
    size += sum(len(os.fsencode(word)) + 1 for word in (path, *argv))
    return variables | {PADDING: b"." * (-size % STRINGS_UNIT)}
