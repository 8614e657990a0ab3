"""Public recordings, made on real machines by many versions of perf."""

import hashlib
import json
import warnings

import pytest

import ptcap
from ptcap.reader import PerfData, RecordType, extract_pt_auxtraces_and_mmap_data
from tests.support import corpus, ptcap_command


def entries():
    expected = json.loads((corpus() / "expected.json").read_text())
    assert expected
    return [(corpus() / name, answers) for name, answers in expected.items()]


def test_every_mapping_is_found():
    for path, answers in entries():
        with PerfData(path) as data:
            assert len(list(data.records(RecordType.MMAP))) == answers["mmap"], path
            assert len(list(data.records())) > answers["mmap"] + answers["mmap2"], path
        with warnings.catch_warnings(action="ignore"):
            assert len(extract_pt_auxtraces_and_mmap_data(path)[1]) == answers["mmap2"], path


@pytest.mark.parametrize("streamed", [False, True])
def test_every_trace_is_exact(streamed):
    for path, answers in entries():
        with path.open("rb") as file:
            if not answers["pt_streams"]:
                with pytest.raises(ptcap.NoTraceError):
                    ptcap.extract(file if streamed else path)
                continue
            session = ptcap.extract(file if streamed else path)
        found = [
            {
                "cpu": stream.cpu,
                "size": stream.size,
                "segments": len(stream.segments),
                "sha256": hashlib.sha256(stream.data).hexdigest(),
            }
            for stream in session.streams
        ]
        assert found == answers["pt_streams"], path
        assert len(session.mappings) == answers["mmap"] + answers["mmap2"]
        assert session.complete


def test_what_decoders_need_is_kept():
    session = ptcap.extract(corpus() / "pt-file-4.14.data")
    assert session.cpu == ("GenuineIntel", 6, 78, 3)
    config = session.config
    assert (config.tsc, config.mtc, config.mtc_period, config.noretcomp) == (True, True, 3, False)
    assert (config.tsc_ctc_numerator, config.tsc_ctc_denominator) == (100, 2)
    for stream in session.streams:
        start = next(s for s in session.switches[stream.cpu] if s.kind == "start")
        at = bytes(stream.data).index(b"\x19")
        first_tsc = int.from_bytes(stream.data[at + 1 : at + 8], "little")
        assert 0 < session.clock.to_time(first_tsc) - start.time < 2000


@pytest.mark.parametrize(
    ("name", "words"),
    [("coresight-etm.data", "Arm CoreSight"), ("hybrid.data", "cpu_core/cycles:ppp/")],
)
def test_a_file_without_pt_is_described(name, words, tmp_path):
    done = ptcap_command("extract", corpus() / name, "-o", tmp_path / "out", status=1)
    assert words in done.stderr
    assert not list(tmp_path.iterdir())
