"""Each piece of code is translated once, and never serves code that differs."""

import pytest

import ptcap
from tests.capture.software.helpers import (
    DEFAULTS,
    behaviour,
    flows,
    passes,
    patch_supervisor,
    record,
    record_as_native,
    stops_counter,
)
from tests.judges import perf


def plugin():
    return behaviour("plugin.c", "-shared", "-fPIC", "-DANSWER=2")


@pytest.mark.parametrize("linking", ["-pie", "-no-pie"])
@pytest.mark.parametrize("case", ["patched_by_a_child", "patched_under_a_thread"])
def test_a_patch_is_one_processs_own(case, linking):
    passes([behaviour("shared_code.c", linking), case], cpu="all")


@pytest.mark.parametrize("case", ["loaded_by_another_thread", "loaded_with_no_way_to_share"])
def test_a_library_that_comes_later(case):
    session = passes([behaviour("shared_code.c"), case, plugin()], cpu="all")
    assert perf.errors(session.path / "perf.data") == []


def test_later_execs_and_recordings_translate_next_to_nothing(monkeypatch, tmp_path):
    stops = stops_counter(monkeypatch, tmp_path)
    with ptcap.Recorder(backend="software", no_cache=True) as recorder:
        counts = []
        for script in ("/bin/true; :", "/bin/true; :", "/bin/true; " * 11 + ":"):
            recorder.run(["sh", "-c", script])
            counts.append(stops())
    first, again, eleven = counts
    assert again < first / 4
    assert (eleven - again) / 10 < 60


@pytest.mark.parametrize("case", ["many_mappings", "calls_from_generated_code"])
def test_what_needs_no_stop_makes_none(monkeypatch, tmp_path, case):
    stops, counts = stops_counter(monkeypatch, tmp_path), []
    with ptcap.Recorder(backend="software") as recorder:
        for rounds in (2, 2, 2000):
            argv = [behaviour("shared_code.c"), case, str(rounds)]
            assert recorder.run(argv, stdout=DEFAULTS["stdout"]).stdout == b"ok\n"
            counts.append(stops())
    assert counts[2] - counts[1] < 20


def test_a_full_unit_gives_way_to_the_private_one(monkeypatch):
    patch_supervisor(
        monkeypatch,
        "from ptcap.capture.software.translator import shared_unit; "
        "shared_unit._LEAST = shared_unit._MOST = 128 << 10",
    )
    argv = ["sh", "-c", '"$0" recursion; "$0" recursion; :', behaviour("flow.c")]
    assert len(flows(record_as_native(argv, no_cache=True))) == 3


def test_nothing_is_kept_of_a_process_that_has_ended():
    count = "ls /proc/$PPID/fd | wc -l; wc -l < /proc/$PPID/maps"
    script = f"{count}; {count}; " + "/bin/true; (:); " * 40 + count
    *_, files, maps, files_after, maps_after = map(int, record(["sh", "-c", script]).stdout.split())
    assert files_after - files < 20 and maps_after - maps < 20


def test_a_child_does_not_run_code_that_was_kept_from_it():
    assert record_as_native([behaviour("shared_code.c"), "kept_from_a_child"]).stdout == b"ok\n"
