"""What a reader sees on a page, and the recordings that several tests share."""

import json
from functools import cache

from tests.decode.programs import record
from tests.support import build

NAMES = "#rows td.name"


@cache
def deep():
    return record(build("answers/deep.c"))


@cache
def words(*flags):
    return record(build("answers/words.cpp", "-O3", *flags), repeatable=True)


def flame(name):
    return f".flame[aria-label={json.dumps(name)}]"


def text(page, selector):
    (found,) = page.texts(selector)
    return found


def number(figure):
    return int(figure.replace(",", ""))


def cells(page, selector):
    """For each element, the first text in each of its children."""
    return page.evaluate(
        f"[...document.querySelectorAll({selector!r})].map("
        "row => [...row.children].map(cell => cell.firstChild?.textContent ?? ''))"
    )


def table(page):
    """All the rows, by heading, once the table has been scrolled to its end."""
    page.evaluate(
        "for (let pane = window['table-pane']; rows.rows.length + 1 < functions.ariaRowCount;) {"
        "  pane.scrollTop = 1e9; pane.dispatchEvent(new Event('scroll')); }"
    )
    headings = page.texts("#columns th")
    return [dict(zip(headings, row, strict=True)) for row in cells(page, "#rows tr")]


def figures(page):
    return sorted(
        (row["Image"], *(number(row[column]) for column in ("Calls", "Own", "Inclusive")))
        for row in table(page)
    )


def figures_of(*profiles):
    return sorted(
        (entry.function.image.name, *entry[1:4]) for p in profiles for entry in p.functions
    )


def search(page, query):
    page.press("/")
    page.type(query)


def choose(page, name):
    """Clicks a function's row."""
    search(page, name)
    page.click(f"#rows tr:nth-child({page.texts(NAMES).index(name) + 1}) .name")
    page.press("Escape")


def tip(page):
    assert not page.evaluate("tip.hidden")
    return dict(zip(page.texts("#tip dt"), page.texts("#tip dd"), strict=True))


def is_in_sight(page, selector, within):
    return page.evaluate(
        f"{{ const [inner, outer] = [{selector!r}, {within!r}].map("
        "    selector => document.querySelector(selector).getBoundingClientRect());"
        "  inner.top >= outer.top && inner.bottom <= outer.bottom }"
    )
