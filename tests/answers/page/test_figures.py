"""A report's page, in Chromium: its figures are the library's, in every view."""

import json
import os
import shutil
import subprocess

import pytest

from ptcap import decode
from ptcap.answers.page import forest, lines
from tests.answers.page.reading import (
    NAMES,
    cells,
    choose,
    deep,
    figures,
    figures_of,
    flame,
    is_in_sight,
    number,
    search,
    table,
    text,
    tip,
    words,
)
from tests.decode.listings import BASE, Scene
from tests.decode.programs import counted, record
from tests.decode.sessions import Recording
from tests.export.decoded import sessions
from tests.support import PROGRAMS, new_python, tool


def entry(profile, name):
    return next(entry for entry in profile.functions if entry.function.name == name)


def test_the_table_follows_the_zoom(show):
    profile, page = decode.profile(counted()), show("report", counted())
    work, whole = entry(profile, "work"), page.box(flame("all"))["width"]
    share = work.inclusive_instructions / profile.instructions
    assert page.box(flame("work"))["width"] == pytest.approx(whole * share, abs=1)
    assert figures(page) == figures_of(profile)

    page.click(flame("work"))
    page.click("#close")
    assert page.settle().box(flame("work"))["width"] == whole
    rows = {row["Function"]: row for row in table(page)}
    assert sum(number(row["Own"]) for row in rows.values()) == work.inclusive_instructions
    assert number(rows["fibonacci"]["Calls"]) == json.loads(counted().stdout)["fibonacci"]
    assert "dl_main" not in rows
    page.click("#reset")
    assert page.texts(flame("dl_main")) == ["dl_main"]


def test_a_row_opens_that_function_with_its_callers_callees_and_lines(show):
    page, calls = show("report", counted()), json.loads(counted().stdout)
    choose(page, "main")
    assert text(page, "#function-name") == "main"
    assert page.evaluate("search.value") == ""
    assert page.texts(flame("dl_main") + ".match") == []
    assert [row[:2] for row in cells(page, "#callers > *")] == [
        ["__libc_start_call_main", "1 call"]
    ]

    choose(page, "fibonacci")
    callers = {name: said for name, said, _ in cells(page, "#callers > *")}
    assert callers == {"work": "120 calls", "fibonacci": f"{calls['fibonacci'] - 120:,} calls"}
    assert page.texts("#callees .name") == ["fibonacci", "leaf"]
    source = (PROGRAMS / "decode/counted.c").read_text().splitlines()
    shown = cells(page, "#source .line")
    assert all(code == source[int(line) - 1] for _, line, code in shown)
    own = entry(decode.profile(counted()), "fibonacci").instructions
    assert sum(number(count or "0") for count, _, _ in shown) == own

    page.click("#callees > :last-child")
    assert text(page, "#function-name") == "leaf"
    page.click("#merge")
    assert page.texts(".flame") == ["all", "leaf"]
    assert table(page)[0]["Calls"] == f"{calls['leaf']:,}"


def test_work_below_deep_recursion_has_its_share(show):
    profile, page = decode.profile(deep()), show("report", deep())
    share = entry(profile, "labour").inclusive_instructions / profile.instructions
    assert share > 0.98
    assert is_in_sight(page, flame("labour"), "#viewport")
    choose(page, "descend")
    callers = [row[:2] for row in cells(page, "#callers > *")]
    assert callers == [["main", "1 call"], ["descend", "2,999 calls"]]

    search(page, "labour")
    assert text(page, "#matches").startswith(f"1 function, {share:.1%} of the instructions")
    page.click("#fold")
    assert text(page, "#matches").startswith(f"1 function, {share:.1%} of the instructions")
    page.click("#next")
    assert is_in_sight(page, flame("labour"), "#viewport")
    assert int(page.evaluate("document.querySelector('.cursor.match').ariaLevel")) > 3000
    assert len(page.texts(".flame")) < 100


def test_the_inlined_view(show):
    page = show("report", words(), "--inline")
    assert figures(page) == figures_of(decode.profile(words(), inline=True))
    page.click(flame("main"))
    page.click("#close")
    assert page.texts(".flame.inline")
    page.click("#inline")
    assert (text(page, "#scope-text b"), page.texts(".flame.inline")) == ("within main", [])
    page.click("#reset")
    assert figures(page.settle()) == figures_of(decode.profile(words()))


def test_the_python_view(show):
    script = "def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\nfib(15)"
    session = record(new_python(), "-S", "-c", script, python=True)
    page = show("report", session, "--python")
    assert figures(page) == figures_of(decode.profile(session, python=True))
    assert [row["Calls"] for row in table(page) if row["Function"] == "fib"] == ["1,973"]
    assert "_PyEval_EvalFrameDefault" not in page.texts(NAMES)

    page.click("#python")
    search(page, "malloc")  # whose calls are all too thin or too deep to be seen
    assert len(page.texts(".flame.holds")) > 10
    assert page.texts(flame("all") + ".holds") == ["all"]
    visited = []
    for place in (1, 2, 3):
        page.press("Enter")
        assert f" {place} of " in text(page, "#matches")
        assert is_in_sight(page, ".cursor.match", "#viewport")
        assert page.box(".cursor.match")["width"] >= 80
        page.hover(".cursor.match")
        assert "malloc" in text(page, "#tip .name").lower()
        visited.append(number(tip(page)["Inclusive instructions"].split()[0]))
    assert visited == sorted(visited, reverse=True)
    page.press("Enter", shift=True)
    assert " 2 of " in text(page, "#matches")


def test_hardware_times(show):
    session = sessions.per_cpu().session
    profile, page = decode.profile(session), show("report", session, width=1400)
    work = entry(profile, "work")
    (row,) = (row for row in table(page) if row["Function"] == "work")
    figure, unit = row["Inclusive time"].split()
    assert float(figure) * {"µs": 1e3, "ms": 1e6}[unit] == pytest.approx(work.inclusive_time, 0.01)
    page.evaluate("measure.value = 'time'; measure.onchange()")
    share = work.inclusive_time / sum(root.inclusive_time for root in profile.roots)
    whole = page.box(flame("all"))["width"]
    assert page.box(flame("work"))["width"] == pytest.approx(whole * share, abs=1)
    assert text(page, "th[aria-sort]") == "Own time"


def test_names_stay_text(show, tmp_path):
    scene = Scene("a: call b; hlt; b: syscall; c: syscall")
    names = ["</script><script>alert(1)</script>", "<!--{{data}}<img src=x>\x1b\udcff"]
    recording = Recording(tmp_path / "s").code(BASE, scene.code)
    recording.names({names[0]: (BASE, 6), names[1]: (BASE + 6, 4)})
    packets = scene.packets("psb tsc:1000 tip_pge:a tip_pgd tsc:3500 tip_pge:c tip_pgd ovf")
    page = show("report", recording.trace(packets).session())
    assert page.texts(NAMES) == ["<!--{{data}}<img src=x>\\x1b\\xff", names[0]]
    assert [row["Inclusive time"] for row in table(page)] == ["2.50 µs"] * 2
    page.click(NAMES)
    page.hover(flame(names[0]))
    assert text(page, "#tip .name") == names[0]


def test_a_trace_of_nothing(show, tmp_path):
    page = show("report", Scene("a: syscall").session(tmp_path / "s", "psb"))
    assert (page.texts(".flame"), page.texts(NAMES)) == (["all"], [])


def test_a_tree_too_large_is_cut_and_says_what_is_exact(show, monkeypatch):
    monkeypatch.setattr(forest, "MOST_NODES", 200)
    profile, page = decode.profile(counted()), show("report", counted(), afresh=True)
    assert figures(page) == figures_of(profile)
    assert f"{profile.instructions:,} instructions" in text(page, "#scope-text")
    assert text(page, "#scope-text").endswith("too small to keep. The table is exact.")
    page.click(flame("dl_main"))
    assert text(page, "#scope-text").endswith("figures may be low.")
    assert "[smaller calls]" in page.texts(NAMES)
    search(page, "lookup")
    assert "at least" in text(page, "#matches")


@pytest.mark.soak
def test_source_text_is_left_out_if_it_is_unwanted_or_newer_than_the_run(show, tmp_path):
    source = shutil.copy(PROGRAMS / "answers/deep.c", tmp_path)
    subprocess.run([tool("gcc"), "-g", "-O1", "-o", tmp_path / "deep", source], check=True)
    session = record(tmp_path / "deep")
    for option, reason in (("--no-source", "--no-source"), ("--force", "has changed")):
        page = show("report", session, option)
        choose(page, "labour")
        assert reason in text(page, "#source .file")
        assert cells(page, "#source .hottest")[0][1:] == ["8", ""]
        os.utime(source, (2**32, 2**32))


def test_only_source_files_are_quoted(tmp_path):
    (tmp_path / "secret").write_text("one\ntwo\n")
    (tmp_path / "link.c").symlink_to("secret")
    (tmp_path / "real.c").write_bytes(b"\tone\r\n\x1b\xff\n")
    os.mkfifo(tmp_path / "pipe.c")
    for name in ("secret", "link.c", "pipe.c", "absent.c", "nul\0.c"):
        assert isinstance(lines.quote(str(tmp_path / name), {1}, 2**32), str)
    assert lines.quote(f"{tmp_path}/real.c", {1}, 2**32) == {1: "    one", 2: "\\x1b\\xff", 3: ""}
    assert "too short" in lines.quote(f"{tmp_path}/real.c", {9}, 2**32)
