from collections import Counter

import pytest

import ptcap
from ptcap.export import export
from ptcap.export.decoded import folded
from tests.decode.sessions import TSC
from tests.export.decoded import sessions
from tests.export.decoded.sessions import CENSUS, every_run, record, reported
from tests.support import ptcap_command


def stacks(exported):
    rows = (line.rpartition(" ") for line in exported.path.read_text().splitlines())
    return [(stack.split(";"), int(count)) for stack, _, count in rows]


def own(rows):
    return sum((Counter({frames[-1]: count}) for frames, count in rows), Counter())


@every_run
def test_totals_equal_the_report(run, tmp_path):
    session, counters = run()
    exported = export("folded", session, tmp_path / "out")
    rows = stacks(exported)
    assert own(rows) == reported(session, "instructions")
    inclusive = reported(session, "inclusive_instructions")
    for name in counters:
        assert sum(count for frames, count in rows if name in frames) == inclusive[name]


def test_a_snapshot_says_that_it_is_one(tmp_path):
    exported = export("folded", sessions.snapshot(), tmp_path / "out")
    assert own(stacks(exported)) == reported(sessions.snapshot(), "instructions")
    assert "record without --last" in exported.notes[0]


def test_a_filtered_recording_says_that_it_is_one(tmp_path):
    session = record(CENSUS, "-O2", filter="classify").session
    exported = export("folded", session, tmp_path / "out")
    assert own(stacks(exported)) == reported(session, "instructions")
    assert "outside --filter" in exported.notes[0]


def test_deep_recursion_is_cut_and_loses_no_instruction(tmp_path):
    session = record(CENSUS, "-O2", "deep").session
    exported = export("folded", session, tmp_path / "out")
    rows = stacks(exported)
    assert max(len(frames) for frames, _ in rows) == folded.MAX_DEPTH + 2
    assert own(rows) == reported(session, "instructions")
    assert folded.CUT in exported.notes[0]


def test_a_name_cannot_add_a_frame_or_a_count(tmp_path):
    session = sessions.scripted(tmp_path / "s", "a;b\x1b\udcff 7")
    assert (["outer", "a:b\\x1b\\xff_7"], 2) in stacks(export("folded", session, tmp_path / "out"))


def test_standard_output_is_the_same_on_any_number_of_cores(tmp_path):
    session = sessions.RUNS["pie"]().session
    piped = ptcap_command("export", "folded", session.path, "-o", "-", "-j2").stdout
    assert piped == export("folded", session, tmp_path / "out").path.read_text()


@pytest.mark.parametrize("format", ["folded", "perfetto", "lcov", "drcov", "bolt"])
def test_a_recording_that_cannot_serve_names_the_option(format, tmp_path):
    without_branches = sessions.scripted(tmp_path / "s", config=TSC | 1)
    with pytest.raises(ptcap.SessionError, match=r"record without pt=.branch=0"):
        export(format, without_branches, tmp_path / "out")
    without_code = sessions.scripted(tmp_path / "other", has_code=False)
    with pytest.raises(ptcap.SessionError, match="no instructions that decode; `ptcap report`"):
        export(format, without_code, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("run", "share"), [("family", 0.5), ("family", 100), ("deep", 0.01)])
def test_small_calls_are_summed_and_the_rest_keep_their_totals(run, share, tmp_path):
    session = record(CENSUS, "-O2", run).session
    whole = stacks(export("folded", session, tmp_path / "whole"))
    exported = export("folded", session, tmp_path / "few", min_share=share)
    few, inclusive, kept = stacks(exported), Counter(), Counter()
    for rows, sums in ((whole, inclusive), (few, kept)):
        for frames, count in rows:
            most = 2 if "_dl_start" in frames else 20  # the loader has two functions of one name
            sums.update({tuple(frames[:depth]): count for depth in range(most)})
    least = inclusive[()] * share / 100
    assert {path: count for path, count in kept.items() if folded.SMALL not in path} == {
        path: count for path, count in inclusive.items() if count >= least
    }
    assert f"{own(few)[folded.SMALL] / inclusive[()]:.1%} in all" in exported.notes[0]
