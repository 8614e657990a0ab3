"""The HTML report, in Chromium."""

import json

import pytest

from ptcap import decode
from ptcap.answers import page as report_page
from tests.decode.listings import BASE, Scene
from tests.decode.programs import counted
from tests.decode.sessions import Recording
from tests.judges.browser import browser
from tests.support import ptcap_command

NAMES = "#rows td.name"


@pytest.fixture(scope="module")
def chromium():
    with browser() as page:
        yield page


@pytest.fixture
def show(chromium, tmp_path):
    def open_report(session):
        path = tmp_path / "report.html"
        assert (
            "open it in a browser" in ptcap_command("report", session.path, "--html", path).stdout
        )
        return chromium.open(path)

    yield open_report
    assert chromium.problems == []
    assert all(url.endswith("report.html") or url == "data:," for url in chromium.requests)


def flame(name):
    return f'.flame[title="{name}"]'


def test_the_graph_zooms_and_the_table_sorts(show):
    profile, page = decode.profile(counted()), show(counted())
    work = next(entry for entry in profile.functions if entry.function.name == "work")
    whole = page.box(flame("all"))["width"]
    share = work.inclusive_instructions / profile.instructions
    assert page.box(flame("work"))["width"] == pytest.approx(whole * share, abs=1)
    assert page.texts(NAMES) == [entry.function.name for entry in profile.functions[:200]]

    page.click(flame("work"))
    assert page.box(flame("work"))["width"] == whole
    assert page.texts(flame("dl_main")) == []
    assert f"{work.inclusive_instructions:,} instructions" in page.texts("#detail")[0]
    page.click("#reset")
    assert page.texts(flame("dl_main")) == ["dl_main"]

    page.click("th.number button")
    assert page.texts(NAMES)[0] == "fibonacci"
    assert page.texts("#rows td.number")[0] == f"{json.loads(counted().stdout)['fibonacci']:,}"
    page.click("#more")
    assert len(page.texts(NAMES)) == len(profile.functions)


def test_search_marks_the_graph_and_filters_the_table(show):
    profile, page = decode.profile(counted()), show(counted())
    fibonacci = next(entry for entry in profile.functions if entry.function.name == "fibonacci")
    page.press("/")
    page.type("FIBO")
    assert page.texts(NAMES) == ["fibonacci"]
    assert len(page.texts(".match")) == len(page.texts(flame("fibonacci"))) > 3
    share = fibonacci.inclusive_instructions / profile.instructions
    assert page.texts("#matches") == [f"1 function, {share:.1%} of the instructions"]
    page.press("Escape")
    assert (page.texts(".match"), len(page.texts(NAMES))) == ([], 200)


def test_names_stay_text_and_times_and_gaps_are_shown(show, tmp_path):
    scene = Scene("a: call b; hlt; b: syscall; c: syscall")
    names = ["</script><script>alert(1)</script>", "<!--{{data}}<img src=x>\x1b\udcff"]
    recording = Recording(tmp_path / "s").code(BASE, scene.code)
    recording.names({names[0]: (BASE, 6), names[1]: (BASE + 6, 4)})
    packets = scene.packets("psb tsc:1000 tip_pge:a tip_pgd tsc:3500 tip_pge:c tip_pgd ovf")
    page = show(recording.trace(packets).session())
    assert page.texts(NAMES) == ["<!--{{data}}<img src=x>\\x1b\\xff", names[0]]
    assert page.texts("#rows td:last-child") == ["2.50 µs"] * 2
    assert page.texts("#missing li")[0].startswith("overflow: ")
    page.evaluate("measure.value = 'time'; measure.onchange()")
    assert page.evaluate("[...flames.children].map(box => box.style.width)") == ["100%"] * 3


def test_a_tree_too_large_for_the_page_is_cut_and_says_so(chromium, tmp_path, monkeypatch):
    monkeypatch.setattr(report_page, "MOST_NODES", 10)
    path = tmp_path / "report.html"
    path.write_text(report_page.render(decode.profile(counted()), "title", "source", []))
    page = chromium.open(path)
    assert len(page.texts(".flame")) == 11
    assert page.texts("#missing li") == ["the flame graph leaves out calls below its 10 largest"]
