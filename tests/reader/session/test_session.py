"""The session directory: its name, its lifetime and its checks."""

import gc
import json
import os
import pickle
import shutil
import subprocess
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

import pytest

import ptcap
from ptcap.reader.files import checksum_of, copy_regular
from ptcap.reader.session.amend import note_exit
from ptcap.reader.session.staging import Staging
from ptcap.reader.session.verify import find_damage
from tests.reader.builder import PID, Builder, traces
from tests.support import NOBODY, ROOT


@pytest.fixture
def session(tmp_path):
    (tmp_path / "x.so").write_bytes(b"code")
    data = Builder().comm(b"x").mmap2(4096, 4096, "/x.so").trace(b"abc").file()
    return ptcap.extract(data, tmp_path / "out", sysroot=tmp_path)


def recording(trace=b"abc"):
    return Builder().trace(trace).file()


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def test_the_files_are_those_of_the_contract(session):
    manifest = json.loads((session.path / "session.json").read_text())
    assert (manifest["format"], manifest["backend"], manifest["target"]) == (1, None, None)
    (stream,) = manifest["streams"]
    assert stream.items() >= {"file": "trace/cpu0.pt", "cpu": 0, "tid": None, "size": 3}.items()
    assert stream["segments"][0].items() >= {"offset": 0, "size": 3, "kind": "continuous"}.items()
    (entry,) = json.loads((session.path / "maps.json").read_text())
    assert entry.items() >= {"pid": PID, "addr": 4096, "image": "images/1-x.so"}.items()


def test_a_session_can_be_moved(session, tmp_path):
    moved = ptcap.load(session.path.rename(tmp_path / "elsewhere"))
    assert moved.mapping_at(PID, 4096).image.read_bytes() == b"code"
    assert not find_damage(moved)


def test_a_temporary_session_lasts_until_closed_and_its_views_longer():
    with ptcap.extract(recording()) as session:
        view = session.streams[0].data
        assert session.path.stat().st_mode & 0o077 == 0
    assert not session.path.exists()
    assert view == b"abc"
    assert view.readonly


def test_a_temporary_session_lasts_as_long_as_its_streams():
    stream = ptcap.extract(recording()).streams[0]
    gc.collect()
    path = stream.path
    assert stream.data == b"abc"
    del stream
    assert not path.parent.parent.exists()


def test_a_forked_child_does_not_delete_it():
    code = "import os, sys, ptcap; s = ptcap.extract(sys.stdin.buffer)\n"
    code += "if os.fork(): os.wait(); print(bytes(s.streams[0].data))"
    done = subprocess.run([sys.executable, "-c", code], input=recording(), capture_output=True)
    assert done.stdout == b"b'abc'\n"


def test_save_keeps_it(tmp_path):
    with ptcap.extract(recording()) as session:
        temporary = session.path
        assert session.save(tmp_path / "kept") == session.path == tmp_path / "kept"
        with pytest.raises(ptcap.OutputError, match="inside the session"):
            session.save(tmp_path / "kept" / "again")
    assert not temporary.exists()
    assert traces(session) == traces(ptcap.load(tmp_path / "kept")) == {0: b"abc"}
    assert not find_damage(session)


def test_a_pickle_is_a_path_that_owns_nothing():
    session = ptcap.extract(recording(bytes(100_000)))
    session.stdout = b"said"
    assert len(session.streams[0].data) > 50 * len(pickle.dumps((session, session.streams)))
    with pickle.loads(pickle.dumps(session)) as copy:
        assert (traces(copy), copy.stdout) == (traces(session), b"said")
    assert session.path.exists()


def test_force_replaces_only_a_session(session, tmp_path):
    with pytest.raises(ptcap.OutputError, match="force=True"):
        ptcap.extract(recording(b"new"), session.path)
    with pytest.raises(ptcap.FormatError):
        ptcap.extract(b"rubbish", session.path, force=True)
    (session.path / "perf.data").write_bytes(recording())
    with pytest.raises(ptcap.OutputError, match="would delete the input"):
        ptcap.extract(session.path / "perf.data", session.path, force=True)
    assert traces(ptcap.load(session.path)) == {0: b"abc"}
    assert traces(ptcap.extract(recording(b"new"), session.path, force=True)) == {0: b"new"}

    (tmp_path / "other").mkdir()
    (tmp_path / "other/session.json").write_text('{"user": "of another program"}')
    for output in (tmp_path, tmp_path / "other", tmp_path / "x.so"):
        with pytest.raises(ptcap.OutputError, match="not a session"):
            ptcap.extract(recording(), output, force=True)
    assert sorted(os.listdir(tmp_path)) == ["other", "out", "x.so"]


@pytest.mark.parametrize("name", ["x.so/out", "n" * 300])
def test_an_output_that_cannot_be_made_is_refused_at_once(name, session, tmp_path):
    with pytest.raises(ptcap.OutputError, match="cannot create"):
        Staging(tmp_path / name)


def test_a_name_taken_meanwhile_loses_nothing(tmp_path):
    staging = Staging(tmp_path / "out")
    (staging.path / "ours").touch()
    (tmp_path / "out").write_text("theirs")
    with pytest.raises(ptcap.OutputError, match=r"is in .*out-1"):
        staging.commit()
    staging.discard()
    assert ((tmp_path / "out").read_text(), os.listdir(tmp_path / "out-1")) == ("theirs", ["ours"])


def test_concurrent_runs_get_their_own_numbers(tmp_path):
    stagings = [Staging.numbered("./my prog", tmp_path) for _ in range(20)]
    for staging in stagings:
        (staging.path / "session.json").touch()
    with ThreadPoolExecutor(8) as pool:
        names = {path.name for path in pool.map(Staging.commit, stagings)}
    assert names == set(os.listdir(tmp_path)) == {f"ptcap-my_prog-{n}" for n in range(1, 21)}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")
def test_under_sudo_it_belongs_to_the_user(tmp_path, monkeypatch):
    monkeypatch.setenv("SUDO_UID", str(NOBODY))
    monkeypatch.setenv("SUDO_GID", str(NOBODY))
    ptcap.extract(recording(), tmp_path / "new/out")
    assert {path.stat().st_uid for path in tmp_path.rglob("*")} == {NOBODY}


@pytest.mark.parametrize(
    "name", ["trace/cpu0.pt", "images/1-x.so", "maps.json", "tasks.json", "sideband.data"]
)
def test_a_missing_cut_or_altered_file_is_noticed(session, name):
    path = session.path / name
    content, found = path.read_bytes(), []
    for change in (b"?" + content[1:], content + b" ", content[:-1], None, os.mkfifo):
        path.unlink(missing_ok=True)
        if change:
            change(path) if callable(change) else path.write_bytes(change)
        found += [problem.kind for problem in find_damage(session) if name in problem.message]
    assert found == [f"{kind}-file" for kind in ("altered", "altered", "cut", "missing", "missing")]


def test_session_json_may_be_reformatted_but_not_altered(session):
    edit(session.path / "session.json", lambda manifest: None)
    assert not find_damage(ptcap.load(session.path))
    edit(session.path / "session.json", lambda manifest: manifest.update(complete=False))
    assert [problem.kind for problem in find_damage(ptcap.load(session.path))] == ["altered-file"]


def test_a_newer_format_is_refused_by_name(session):
    (session.path / "session.json").write_text('{"format": 2}')
    with pytest.raises(ptcap.SessionError, match="format 2, and this ptcap reads format 1"):
        ptcap.load(session.path)


def use(path):
    session = ptcap.load(path)
    parts = [(stream.segments, stream.data) for stream in session.streams]
    return parts, session.mappings_at(PID), session.threads, session.switches, find_damage(session)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("session.json", lambda m: m["streams"][0].update(file="../x.so")),
        ("session.json", lambda m: m["streams"][0].update(file="/dev/zero")),
        ("session.json", lambda m: m["streams"][0].update(size="3")),
        ("session.json", lambda m: m["streams"][0].update(size=4)),
        ("session.json", lambda m: m["streams"][0].update(tid=1)),
        ("session.json", lambda m: m["streams"][0]["segments"][0].update(size=99)),
        ("session.json", lambda m: m["files"][0].update(file="trace/../../x.so")),
        ("session.json", lambda m: m["clock"].update(shift=10**9)),
        ("session.json", lambda m: m.update(problems=None)),
        ("session.json", lambda m: m.pop("config")),
        ("maps.json", lambda m: m[0].update(image="../x.so")),
        ("maps.json", lambda m: m[0].update(len=-1)),
        ("maps.json", lambda m: m[0].update(addr=1 << 99)),
        ("maps.json", lambda m: m[0].update(tid=1 << 31)),
        ("tasks.json", lambda m: m[0].update(name="\ud800")),
        ("tasks.json", lambda m: m.append(3)),
    ],
)
def test_json_that_makes_no_sense_is_refused(session, name, change):
    edit(session.path / name, change)
    with pytest.raises(ptcap.SessionError, match="is damaged"):
        use(session.path)


@pytest.mark.parametrize("name", ["session.json", "maps.json", "trace/cpu0.pt", "sideband.data"])
def test_a_fifo_in_a_session_does_not_block(session, name):
    (session.path / name).unlink()
    os.mkfifo(session.path / name)
    with pytest.raises(ptcap.SessionError, match="not a regular file"):
        use(session.path)


@pytest.mark.parametrize("text", ["", "[" * 100_000, '{"format": true}'], ids=len)
def test_session_json_that_is_not_ours(session, text):
    (session.path / "session.json").write_text(text)
    with pytest.raises(ptcap.SessionError, match="is damaged"):
        ptcap.load(session.path)


def test_what_is_no_session_is_named(session, tmp_path):
    paths = {"x.so": "ptcap extract", "absent": "does not exist", "": "has no session.json"}
    for name, words in paths.items():
        with pytest.raises(ptcap.SessionError, match=words):
            ptcap.load(tmp_path / name)


def test_loading_reads_nothing_but_session_json(session):
    for name in ("maps.json", "tasks.json", "sideband.data"):
        (session.path / name).unlink()
    shutil.rmtree(session.path / "trace")
    assert ptcap.load(session.path).streams[0].size == 3


@pytest.mark.parametrize("places", [[], [0], [1 << 20], [5, 3 << 20, (4 << 20) - 4]])
def test_holes_are_summed_and_copied_as_zeros(places, tmp_path):
    with (tmp_path / "sparse").open("wb") as file:
        for place in places:
            file.seek(place)
            file.write(b"code")
        file.truncate(4 << 20)
    content = (tmp_path / "sparse").read_bytes()
    assert checksum_of(tmp_path / "sparse") == (len(content), zlib.crc32(content))
    copy_regular(tmp_path / "sparse", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == content
    assert (tmp_path / "copy").stat().st_blocks <= (tmp_path / "sparse").stat().st_blocks


def test_noting_an_exit_changes_only_the_target(tmp_path):
    path = shutil.copytree(ROOT / "tests/fixtures/session-1", tmp_path / "session")
    before = (path / "session.json").read_text().splitlines()
    note_exit(path, 9, True)
    after = (path / "session.json").read_text().splitlines()
    changed = [old.split('"')[1] for old, new in zip(before, after, strict=True) if old != new]
    assert changed == ["target", "crc32"]
    session = ptcap.load(path)
    assert (session.returncode, session.timed_out, find_damage(session)) == (9, True, [])
