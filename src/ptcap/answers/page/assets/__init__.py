"""The markup, the style and the script of a page, which loads nothing and works offline.

The script's `model/` holds the view and works out its figures, and each of its `parts/` draws one
part of the page.
"""

from __future__ import annotations

import json
import posixpath
import re
from importlib import resources

STYLES = ("page.css", "graph.css", "tables.css")

_IMPORT = re.compile(r'^import (\{[^}]*\}) from "([^"]+)";', re.M)
_EXPORT = re.compile(r"^export (?:const|function|async function) ([\w$]+)", re.M)


def render(data: dict[str, object]) -> str:
    """The page, in ASCII."""
    parts = {
        "style": "\n".join(map(_read, STYLES)),
        "script": "\n".join(["const modules = {};", *_bundle("main.js", set())]),
        "data": json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    }
    return re.sub(r"\{\{(\w+)\}\}", lambda slot: parts[slot[1]], _read("page.html"))


def _bundle(path: str, done: set[str]) -> list[str]:
    """A module after those that it imports, each in a scope of its own."""
    if path in done:
        return []
    done.add(path)
    source, earlier = _read(path), []

    def link(statement: re.Match[str]) -> str:
        other = posixpath.normpath(posixpath.join(path, "..", statement[2]))
        earlier.extend(_bundle(other, done))
        return f'const {statement[1]} = modules["{other}"];'

    body = re.sub(r"^export ", "", _IMPORT.sub(link, source), flags=re.M)
    scope = f"async () => {{\n{body}return {{{', '.join(_EXPORT.findall(source))}}};\n}}"
    return [*earlier, f'modules["{path}"] = await ({scope})();']


def _read(name: str) -> str:
    return resources.files(__name__).joinpath(name).read_text(encoding="ascii")
