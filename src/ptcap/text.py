"""Names, counts and commands as people read them, made safe to show."""

from __future__ import annotations

from collections.abc import Iterable

LONGEST, LONGEST_WORD = 100, 40  # characters of a command, and of a word in one that is longer


def printable(text: str) -> str:
    """`text` with control characters and undecodable bytes spelled as escapes."""
    return text if text.isprintable() else "".join(map(_escape, text))


def _escape(character: str) -> str:
    if character.isprintable():
        return character
    if 0xDC80 <= ord(character) <= 0xDCFF:  # os.fsdecode's stand-in for a byte
        return f"\\x{ord(character) - 0xDC00:02x}"
    return character.encode("unicode_escape").decode()


def plural(count: int, noun: str) -> str:
    """`1 mapping`, `2,048 mappings`."""
    return f"{count:,} {noun}{'' if count == 1 else 'es' if noun.endswith('s') else 's'}"


def signal_name(number: int) -> str:
    """`SIGSEGV`, or `signal 40` for one that has no name."""
    import signal

    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def process_label(name: str | None) -> str:
    """For a process whose arguments are not known."""
    return f"[{name or '?'}]"


def address_ranges(addresses: Iterable[int], listed: int = 6, apart: int = 1 << 20) -> str:
    """`0x401000-0x4012f0, 0x7f0000001040`. Of many ranges, those with the most addresses."""
    runs: list[list[int]] = []
    for address in sorted(set(addresses)):
        if not runs or address - runs[-1][-1] >= apart:
            runs.append([])
        runs[-1].append(address)
    chosen = sorted(sorted(runs, key=len, reverse=True)[:listed])
    text = ", ".join(f"{run[0]:#x}" + f"-{run[-1]:#x}" * (len(run) > 1) for run in chosen)
    more = f" and {plural(len(runs) - listed, 'other range')}" if len(runs) > listed else ""
    return text + more if runs else "no address that it names"


def short_command(argv: list[str]) -> str:
    """Files tell one command from the next better than options do, so those go first."""
    import shlex

    if len(text := shlex.join(argv)) <= LONGEST:
        return text
    words = [shlex.quote(argv[0].rpartition("/")[2])]
    for word in argv[1:]:
        if not word.startswith("-"):
            words.append(shlex.quote(word))
        elif words[-1] != "...":
            words.append("...")
    if len(" ".join(words)) > LONGEST:
        half = LONGEST_WORD // 2
        words = [w if len(w) <= LONGEST_WORD else f"{w[:half]}...{w[-half:]}" for w in words]
    text = " ".join(words)
    return text if len(text) <= LONGEST else f"{text[: LONGEST - 3]}..."
