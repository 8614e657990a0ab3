"""The pages of `diff` and `calls`, in Chromium."""

import json
from functools import cache

import pytest

from ptcap import decode
from tests.answers.page.reading import cells, flame, number, table, text, tip, words
from tests.decode.programs import program, record
from tests.export.decoded import sessions
from tests.support import build, ptcap_command


@cache
def requests():
    return record(build("answers/requests.c"), "800", values=["parse"])


def redness(page, name):
    style = f"getComputedStyle(document.querySelector({flame(name)!r}))"
    red, _, blue = json.loads(f"[{page.evaluate(f'{style}.backgroundColor')[4:-1]}]")
    return red - blue


def changes(page):
    return [(number(row["Own, old"]), number(row["Own, new"])) for row in table(page)]


def test_a_diff_is_coloured_by_change(show):
    old, new = words(), words("-DREGRESSED")
    costs, page = decode.diff_costs(old, new), show("diff", old, new)
    assert sorted(changes(page)) == sorted(entry.instructions for entry in costs.functions)
    assert page.texts("#rows td.name")[0].startswith("(new) words::is_new(")
    assert "{:,} → {:,}".format(*costs.instructions) in text(page, "#summary")
    assert redness(page, "main") > 80 > 30 > abs(redness(page, "dl_main"))
    main = next(entry for entry in costs.functions if entry.name == "main")
    page.hover(flame("main"))
    assert tip(page)["Inclusive"].startswith("{:,} → {:,}".format(*main.inclusive_instructions))

    page.click(flame("main"))
    page.click("#close")
    sums = map(sum, zip(*changes(page.settle()), strict=True))
    assert tuple(sums) == main.inclusive_instructions
    assert redness(show("diff", new, old), "main") < -80


def test_a_diff_under_a_function(show):
    pair = words(), words("-DREGRESSED")
    costs, page = decode.diff_costs(*pair, under="count"), show("diff", *pair, "--under", "count")
    assert page.texts(".flame")[:2] == ["all", "words::count(int)"]
    assert "{:,} → {:,}".format(*costs.instructions) in text(page, "#scope-text")
    assert "only what ran under count" in text(page, "#summary")


def test_a_diff_says_that_a_run_crashed(show):
    page = show("diff", requests(), record(program("crashes.c"), "store"))
    assert page.texts("#missing li")[0].startswith("new: the run crashed with SIGSEGV")


def test_calls_have_a_histogram_and_each_its_graph(show):
    found, page = decode.function_calls(requests(), "handle"), show("calls", requests(), "handle")
    assert text(page, "#title") == "800 calls of handle"
    assert f"p50 {found.instructions.p50:,}" in page.texts("#percentiles > *")
    bars = page.evaluate("[...histogram.children].map(bar => bar.ariaLabel.split(': ')[1])")
    assert sum(number(bar.split()[0]) for bar in bars if bar) == 800
    assert text(page, "#scope-text").endswith(f"{found.instructions.total:,} instructions")

    page.click(".bin:last-child")
    assert text(page, "#scope-text") == f"Showing call 200: {found.instructions.max:,} instructions"
    assert page.texts(".flame") == ["all", "handle", "compact", "sift"]
    assert page.evaluate("getComputedStyle(histogram.lastChild, '::before').height") != "0px"

    sleeper = [row[0] for row in cells(page, "#calls tbody tr")].index("400")
    page.click(f"#calls tbody tr:nth-child({sleeper + 1}) td")
    assert page.evaluate("measure.value") == "waited"
    assert page.texts(".flame")[2] == "refresh"
    assert "[system call]" in page.texts(".flame")


def test_one_call_with_its_values(show):
    call = decode.call_detail(requests(), "parse", 7).call
    page = show("calls", requests(), "parse", "--number", 7)
    assert text(page, "#scope-text") == f"Showing call 7: {call.instructions:,} instructions"
    assert cells(page, "#calls [aria-selected=true]")[0][-1] == "(7)"
    assert sum(number(row["Own"]) for row in table(page)) == call.instructions


@pytest.mark.soak
def test_calls_that_were_all_cut_short(show):
    page = show("calls", requests(), "exit")
    assert cells(page, "#calls tbody tr")[1][0] == "1, cut short"
    assert page.texts(".bin") == []


def test_calls_by_hardware_time(show):
    session = sessions.per_cpu().session
    found = decode.function_calls(session, "work", sort="time")
    page = show("calls", session, "work", "--sort", "time")
    figure, unit = page.texts("#percentiles b")[-1].split()
    assert float(figure) * {"µs": 1e3, "ms": 1e6}[unit] == pytest.approx(found.time.max, 0.01)


def test_a_page_replaces_no_other_file_and_has_no_paths(tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    path = requests().path
    for command in (["calls", path, "handle"], ["diff", path, path]):
        assert "is not a report" in ptcap_command(*command, "--html", notes, status=1).stderr
    assert "--path" in ptcap_command("diff", "--path", path, path, "--html", notes, status=2).stderr
    assert notes.read_text() == "mine"
