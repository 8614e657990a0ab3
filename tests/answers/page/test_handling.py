"""A report's page, in Chromium: history, the keyboard, the pointer, and what is legible."""

import pytest

from tests.answers.page.reading import (
    NAMES,
    choose,
    flame,
    is_in_sight,
    search,
    table,
    text,
    tip,
    words,
)
from tests.decode.programs import counted
from tests.export.decoded import sessions

LEAST_CONTRAST = """{
  const light = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((level) => level / 255)
      .map((level) => level <= 0.04045 ? level / 12.92 : ((level + 0.055) / 1.055) ** 2.4)
      .reduce((sum, level, n) => sum + level * [0.2126, 0.7152, 0.0722][n], 0.05);
  Math.min(...[...document.querySelectorAll(".flame:not(:empty)")].map((box) => {
    const {color, backgroundColor, opacity} = getComputedStyle(box);
    const ratio = light(color) / light(backgroundColor);
    return opacity < 1 ? 0 : Math.max(ratio, 1 / ratio);
  }));
}"""


def focus(page):
    return page.evaluate("document.activeElement.id || document.activeElement.textContent")


def tab_to(page, wanted):
    """How many Tabs it took."""
    for presses in range(1, 16):
        page.press("Tab")
        if focus(page) == wanted:
            return presses
    raise AssertionError(f"Tab does not reach {wanted}")


def test_reloading_keeps_the_view_and_back_gives_the_one_before(show):
    page = show("report", counted())

    def seen():
        parts = "#scope-text", "th[aria-sort]", "#matches", NAMES, ".flame", "#panel:not([hidden])"
        return [page.evaluate("search.value"), *map(page.settle().texts, parts)]

    views = [seen()]
    page.click(flame("work"))
    views.append(seen())
    search(page, "l")
    page.type("e")
    views.append(seen())
    page.click("th[data-key=name] button")
    assert page.texts(NAMES) == sorted(page.texts(NAMES))
    last = seen()
    page.reload()
    assert seen() == last
    for earlier in reversed(views):
        assert seen() != earlier
        page.back()
        assert seen() == earlier


def test_a_spoilt_address_gives_the_first_view(show):
    page = show("report", counted())
    page.click(flame("work"))
    spoilt = "zoom=99999999&selected=99999&measure=x&sort=x&python=true&toString=1&parts=&of="
    page.evaluate(f"location.hash = '{spoilt}' + location.hash.split('of=')[1]")
    assert text(page.reload(), "#scope-text b") == "everything"
    assert text(page, "th[aria-sort]") == "Own"


@pytest.mark.parametrize("width", [768, 400])
def test_names_are_readable_in_a_narrow_window(show, width):
    page = show("report", sessions.per_cpu().session, width=width)
    page.click(NAMES)
    assert page.settle().box(NAMES)["width"] >= 230
    assert page.evaluate("document.documentElement.scrollWidth") == width


def test_pointing_at_a_long_name_gives_its_figures(show):
    page = show("report", words(), "--inline")
    page.click(flame("main"))
    search(page, "_M_emplace_hint_unique")
    page.press("Enter")
    for selector in (".cursor.match", NAMES):
        page.hover(selector)
        assert len(text(page, "#tip .name")) > 60
        assert tip(page).keys() >= {"Inclusive instructions", "Own instructions", "Calls", "Image"}
        box = page.box("#tip dl")
        assert box["right"] <= 1280
        assert 0 <= box["top"] < box["bottom"] <= 800


def test_the_keyboard_alone(show):
    page = show("report", counted())

    def cursor():
        return page.evaluate("document.activeElement.ariaActiveDescendantElement.ariaLabel")

    tab_to(page, "viewport")
    page.press("ArrowDown")
    first = cursor()
    page.press("ArrowRight")
    assert cursor() not in ("all", first)
    page.press("ArrowLeft", "ArrowDown")
    assert text(page, "#tip .name") == (second := cursor())
    page.press("Enter")
    assert (text(page, "#scope-text b"), focus(page)) == (f"within {second}", "viewport")
    page.press("Backspace")
    assert (text(page, "#scope-text b"), cursor()) == (f"within {first}", first)
    page.press("Escape")
    assert (text(page.settle(), "#scope-text b"), focus(page)) == ("everything", "viewport")

    assert tab_to(page, "functions") <= 2
    page.press("ArrowDown", "ArrowDown", "Enter")
    assert (text(page, "#function-name"), focus(page)) == (page.texts(NAMES)[2], "functions")
    page.press(*["PageDown"] * 8)
    assert is_in_sight(page, "#rows :nth-child(83).cursor", "#table-pane")
    tab_to(page.settle(), "Inclusive")
    page.press("Enter")
    assert text(page, "th[aria-sort]") == focus(page) == "Inclusive"
    tab_to(page, "callers")
    caller = page.texts("#callers .name")[0]
    page.press("Enter")
    assert (text(page, "#function-name"), focus(page)) == (caller, "callers")
    page.press("Escape")
    assert focus(page) == "functions"


def test_names_can_be_selected(show):
    page = show("report", counted())
    page.drag_across(flame("dl_main"))
    assert page.evaluate("getSelection().toString()") == "dl_main"
    page.drag_across(NAMES)
    assert page.evaluate("getSelection().toString()").strip() == page.texts(NAMES)[0]
    assert page.evaluate("location.hash") == ""


@pytest.mark.parametrize("is_dark", [False, True])
def test_labels_have_contrast(show, is_dark):
    for arguments in (("report", words(), "--inline"), ("diff", words(), words("-DREGRESSED"))):
        page = show(*arguments)
        page.set_dark(is_dark)
        assert page.evaluate(LEAST_CONTRAST) >= 4.5
        page.click(flame("main"))
        search(page, "count")
        assert page.texts(".flame.match")
        assert page.evaluate(LEAST_CONTRAST) >= 4.5


def test_headings_stay_in_sight_and_colours_have_a_legend(show):
    page = show("report", counted())
    table(page)
    assert page.evaluate("window['table-pane'].scrollTop") > 1000
    assert is_in_sight(page, "#columns th", "#table-pane")

    hue = "e => Number(e.style.getPropertyValue('--hue'))"
    hues = page.evaluate(f"[...document.querySelectorAll('#legend .swatch')].map({hue})")
    images = page.evaluate("[...legend.children].map(item => item.childNodes[1].textContent)")
    own = page.evaluate(f"({hue})(document.querySelector({flame('work')!r}))")
    assert own == pytest.approx(hues[images.index("counted")], abs=5)


def test_a_key_press_redraws_only_what_it_changes(show):
    page = show("report", counted())
    choose(page, "work")
    page.evaluate("window.kept = [...document.querySelectorAll('.flame, .line, #callers > *')]")
    search(page, "f")
    page.type("i")
    assert page.evaluate("kept.length > 50 && kept.every(element => element.isConnected)")
    page.evaluate("kept.push(...rows.children); flames.parentElement.focus()")
    page.press("ArrowDown", "ArrowRight")
    assert page.evaluate("kept.every(element => element.isConnected)")
