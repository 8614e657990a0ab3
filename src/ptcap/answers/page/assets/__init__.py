"""The markup, the style and the script of a page, which loads nothing and works offline."""

from __future__ import annotations

import json
import re
from importlib import resources

STYLES = ("page.css", "graph.css", "tables.css")

_IMPORT = re.compile(r'^import (\{[^}]*\}) from "\./(\w+)\.js";', re.M)
_EXPORT = re.compile(r"^export (?:const|function|async function) ([\w$]+)", re.M)


def render(data: dict[str, object]) -> str:
    """The page, in ASCII."""
    parts = {
        "style": "\n".join(map(_read, STYLES)),
        "script": "\n".join(_bundle("main", set())),
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], _read("page.html"))


def _bundle(name: str, done: set[str]) -> list[str]:
    """A module after those that it imports, each in a scope of its own."""
    if name in done:
        return []
    done.add(name)
    source = _read(f"{name}.js")
    earlier = [text for _, other in _IMPORT.findall(source) for text in _bundle(other, done)]
    body = re.sub(r"^export ", "", _IMPORT.sub(r"const \1 = \2_js;", source), flags=re.M)
    exported = ", ".join(_EXPORT.findall(source))
    return [
        *earlier,
        f"const {name}_js = await (async () => {{\n{body}return {{{exported}}};}})();",
    ]


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="ascii")
