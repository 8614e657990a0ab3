"""The functions that play a part of their own in call stacks, known by their names."""

from __future__ import annotations

import re

from ptcap.decode import _native as native

_STUB = re.compile(r".*@plt|_dl_runtime_resolve\w*|__x86_\w+_thunk\w*|__llvm_retpoline_\w+")
_SAVES = re.compile(r"(_*(sig)?setjmp|_*getcontext)(@.*)?")
_SWITCHES = re.compile(
    r"_*(swap|set)context|(jump|ontop)_fcontext|gogo|runtime\.(gogo|morestack\w*)(\.abi0)?"
)
_ANY = re.compile("|".join(role.pattern for role in (_STUB, _SAVES, _SWITCHES)))

# The PLT's first entry starts by pushing a word of the GOT, and passes the call to the loader.
BINDER_STARTS = (b"\xff\x35", b"\xff\xb3")


def role_of(name: str) -> int:
    """The flags for each block of the function with this symbol."""
    if not _ANY.fullmatch(name):
        return 0
    roles = {native.BLOCK_STUB: _STUB, native.BLOCK_SAVES: _SAVES, native.BLOCK_SWITCHES: _SWITCHES}
    return sum(flag for flag, pattern in roles.items() if pattern.fullmatch(name))
