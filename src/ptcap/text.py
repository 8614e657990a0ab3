"""Names from traced programs, made safe to show."""

from __future__ import annotations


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
