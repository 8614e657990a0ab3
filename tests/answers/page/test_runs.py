"""A report's page, in Chromium: how the run ended, and its processes."""

import pytest

from ptcap import decode
from tests.answers.page.reading import cells, figures, figures_of, flame, text
from tests.decode.listings import Scene
from tests.decode.programs import counted, marked_line, overflowed, program, record
from tests.support import build

STACK = ".alert .list .name"


def test_a_clean_run_has_no_alert(show):
    assert show("report", counted()).texts(".alert") == []


@pytest.mark.parametrize("in_a_thread", [[], pytest.param(["threaded"], marks=pytest.mark.soak)])
def test_a_crash_has_its_signal_place_and_stack(show, in_a_thread):
    session = record(program("crashes.c"), "store", *in_a_thread)
    page, line = show("report", session), marked_line("crashes.c", "store")
    assert text(page, ".alert summary").startswith("Crashed with SIGSEGV at 0x0")
    assert f"in store crashes.c:{line}, thread {session.crash.tid}" in text(page, ".alert summary")
    assert page.texts(STACK)[:3] == ["store", "inner", "outer"]
    page.click(STACK)
    assert page.texts(flame("store") + ".cursor") == ["store"]
    assert "*nowhere = 1;" in text(page, "#source .fault")


@pytest.mark.soak
def test_a_crash_that_a_handler_reports_is_shown_at_its_fault(show):
    page = show("report", record(build("behaviour/deaths.c"), "aborted_in_handler"))
    assert text(page, ".alert summary").startswith("Crashed with SIGSEGV at 0x1238")
    assert page.texts(STACK)[:2] == ["store", "aborted_in_handler"]
    assert page.texts(".alert p") == ["A handler ran after it."]


@pytest.mark.soak
def test_a_filter_that_hides_the_place_of_a_crash_is_owned_up_to(show):
    page = show("report", record(program("crashes.c"), "abort", filter="main"))
    assert "This is only the last place that was traced." in page.texts(".alert p")


@pytest.mark.soak
def test_the_frames_of_an_overflowed_stack_are_counted_and_not_listed(show):
    page = show("report", overflowed())
    (end,) = decode.history(overflowed(), count=0)
    assert page.texts(STACK)[-6:-3] == ["inner", "outer", "main"]
    assert len(page.texts(STACK)) <= 8
    assert page.texts(".alert .list .faint")[-1] == f"#{len(end.stack) - 1}"
    assert " times" in text(page, ".alert .list")


@pytest.mark.parametrize(
    ("script", "title", "place"),
    [
        ("exit 3", "Failed with exit status 3", "_exit"),
        pytest.param("kill $$", "Was killed by SIGTERM", "kill", marks=pytest.mark.soak),
    ],
)
def test_a_failure_has_its_status_place_and_stack(show, script, title, place):
    page = show("report", record("/bin/sh", "-c", script))
    assert text(page, ".alert summary b") == title
    assert page.texts(".alert p") == []
    assert place in page.texts(STACK)[0].lower()
    assert any("__libc_start_main" in name for name in page.texts(STACK))


def test_lost_trace_has_its_place_and_stack(show, tmp_path):
    scene = Scene("Outer: call Inner; hlt; Inner: syscall; after: syscall")
    packets = "psb tip_pge:Outer tip_pgd ovf tip_pge:after tip_pgd"
    page = show("report", scene.session(tmp_path / "s", packets))
    assert text(page, ".alert summary").startswith("The trace has gaps")
    assert "overflowed" in text(page, ".alert p")
    assert page.texts(STACK) == ["Inner", "Outer"]
    assert page.texts("#missing li")[0].startswith("overflow: ")


def test_the_processes_are_a_tree_and_each_can_be_chosen(show):
    session = record("sh", "-c", "ls / | sort | wc -l")
    page, rows = show("report", session), "#process-rows > "
    commands = ["sh -c 'ls / | sort | wc -l'", "ls /", "sort", "wc -l"]
    assert [row[1:3] for row in cells(page, rows + "*")] == [[c, "exit 0"] for c in commands]
    shell, *children = (page.box(f"{rows}:nth-child({n}) input")["x"] for n in (1, 2, 3, 4))
    assert shell < children[0] == children[1] == children[2]

    sort, wc = (decode.profile(session, tid=process.pid) for process in session.processes[2:])
    page.click(rows + ":nth-child(3) .name")
    assert text(page, "#scope-text b") == f"sort (pid {session.processes[2].pid})"
    assert figures(page) == figures_of(sort)
    page.click(rows + ":nth-child(4) input")
    both = f"Showing 2 of 4 threads: {sort.instructions + wc.instructions:,} instructions"
    assert text(page.reload(), "#scope-text") == both
    page.click(rows + ":first-child .name", shift=True)
    assert text(page, "#scope-text b") == "everything"


def test_threads_can_be_chosen_and_a_page_of_one_says_so(show):
    tid = decode.profile(counted()).threads[-1].tid
    expected = figures_of(decode.profile(counted(), tid=tid))
    page = show("report", counted())
    page.click("#process-rows > :last-child .name")
    assert figures(page) == expected

    page = show("report", counted(), "--tid", tid)
    assert f"only thread {tid} is counted, as --tid asked" in page.texts("#missing li")
    assert figures(page) == expected
