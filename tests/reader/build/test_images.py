"""Only the very file that was mapped is saved."""

import io
import os
import shutil
import struct
import subprocess
import sys
import tarfile
import tempfile
from types import SimpleNamespace

import pytest

import ptcap
from ptcap.elf.file import build_id_of
from ptcap.reader import Mapping, Problem
from ptcap.reader.build.from_capture import Origin, SavedCode, build_session
from ptcap.reader.build.image_search import own_vdso
from ptcap.reader.build.origin import FoundMapping
from ptcap.reader.session.verify import find_damage
from tests.reader.builder import (
    PID,
    Builder,
    kinds,
    noise,
    padded,
    pair,
    record,
    string,
    traces,
    words,
)
from tests.support import build, missing, tool

BUILD_ID = bytes(range(1, 21))
HIGH = 0x7F00_0000_0000
HOUR = 3600 * 10**9


def library(build_id=BUILD_ID, *flags):
    flag = f"-Wl,--build-id=0x{build_id.hex()}" if build_id else "-Wl,--build-id=none"
    return build("reader/spin.S", flag, *flags).read_bytes()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def mapping(name, **identity):
    return Builder().trace(b"x").mmap2(HIGH, 4096, name, pgoff=4096, time=1, **identity)


def image(session):
    (only,) = session.mappings
    return only.image and only.image.read_bytes()


@pytest.fixture
def built(tmp_path):
    def make(builder, name="session", **origin):
        put(tmp_path / name / "perf.data", builder.file())
        build_session(tmp_path / name, Origin(**{"backend": "perf", **origin}))
        session = ptcap.load(tmp_path / name)
        assert not find_damage(session)
        return session

    return make


@pytest.mark.parametrize("flags", [(), ("-m32",)])
@pytest.mark.parametrize("build_id", [BUILD_ID, BUILD_ID[:8], None])
def test_the_build_id_is_read(build_id, flags):
    assert build_id_of(library(build_id, *flags)) == (build_id and build_id.hex())


def test_a_file_with_the_build_id_is_copied(tmp_path):
    path = put(tmp_path / "caf\udce9 $(x)\n.so", library())
    session = ptcap.extract(mapping(path, build_id=BUILD_ID).file())
    path.write_bytes(b"rebuilt in place")
    assert (image(session), session.problems) == (library(), [])
    assert (session.mappings[0].image.name, session.mappings[0].image_offset) == (
        "1-caf_x_.so",
        4096,
    )


def test_another_build_is_never_used_even_from_a_sysroot(tmp_path):
    put(tmp_path / "lib/x.so", library(b"\xee" * 20))
    session = ptcap.extract(mapping("/lib/x.so", build_id=BUILD_ID).file(), sysroot=tmp_path)
    assert (image(session), kinds(session), session.complete) == (None, ["changed-image"], True)


@pytest.mark.parametrize("form", ["file", "pipe"])
def test_the_build_id_may_be_in_the_header_and_padded(form, tmp_path):
    path = put(tmp_path / "x.so", library(BUILD_ID[:16]))
    builder, entry = mapping(path), struct.pack("<i24s", -1, BUILD_ID[:16]) + padded(bytes(path))
    if form == "file":
        builder.features[2] = record(0, entry, 2)
    else:
        builder.add(record(67, entry, 2))
    session = ptcap.extract(getattr(builder, form)())
    assert (image(session), session.mappings[0].build_id) == (
        path.read_bytes(),
        BUILD_ID[:16].hex(),
    )


def test_a_file_that_cannot_be_checked_needs_a_sysroot(tmp_path):
    path = put(tmp_path / "x.so", library(None))
    foreign = mapping(path, stat=tmp_path.stat()).file()
    session = ptcap.extract(foreign)
    assert (image(session), kinds(session)) == (None, ["missing-image"])
    assert "--sysroot" in session.problems[0].remedy
    assert image(ptcap.extract(foreign, sysroot="/")) == library(None)


def test_links_in_a_sysroot_stay_inside_it(tmp_path):
    put(tmp_path / "usr/lib/x.so", b"code")
    (tmp_path / "lib").symlink_to("/usr/lib")
    assert image(ptcap.extract(mapping("/lib/x.so").file(), sysroot=tmp_path)) == b"code"


def test_a_local_file_is_checked_by_inode_and_time(tmp_path):
    path = put(tmp_path / "x.so", b"code")
    builder = mapping(path, stat=path.stat())
    assert image(ptcap.extract(builder.file())) == b"code"
    session = ptcap.extract(builder.comm(b"an hour later", time=HOUR).file())
    assert (image(session), kinds(session)) == (None, ["changed-image"])


@pytest.mark.parametrize("leaf", ["elf", ""])
def test_perfs_cache_is_searched(cache, leaf):
    put(cache / ".build-id/01" / BUILD_ID[1:].hex() / leaf, library())
    assert image(ptcap.extract(mapping("/gone", build_id=BUILD_ID).file())) == library()


def test_an_archive_beside_the_recording_is_searched(tmp_path):
    recording = put(tmp_path / "in/perf.data", mapping("/gone", build_id=BUILD_ID).file())
    with tarfile.open(f"{recording}.tar.bz2", "w:bz2") as tar:
        tar.add(put(tmp_path / "x", library()), f"../../gone/{BUILD_ID.hex()}/elf")
    session = ptcap.extract(recording, tmp_path / "in/out")
    assert image(session) == library()
    assert sorted(os.listdir(tmp_path)) == ["in", "x"]
    assert "archive" not in os.listdir(session.path)
    with pytest.raises(ptcap.FormatError, match="cannot read the archive"):
        ptcap.extract(recording, archive=tmp_path / "x")


def test_kcore_serves_the_kernels_mappings(tmp_path):
    builder = Builder(at40=1 << 18).trace(b"x")
    builder.kernel(1, pair(-1, 0) + words(0x401000, 2, 0) + padded(b"[kernel.kallsyms]_text"), 1)
    assert kinds(ptcap.extract(builder.file())) == ["missing-kernel"]
    put(tmp_path / "data", builder.file())
    put(tmp_path / "kcore_dir/kcore", library())
    put(tmp_path / "kcore_dir/kallsyms", b"401000 T _text\n")
    session = ptcap.extract(tmp_path)
    assert (image(session), session.mappings[0].image_offset) == (library(), 0x1000)
    assert (session.kallsyms.read_bytes(), session.problems) == (b"401000 T _text\n", [])


def test_a_deleted_file_is_saved_from_its_descriptor(built, tmp_path):
    path = put(tmp_path / "x.so", b"code")
    os.utime(path, ns=(0, 0))
    builder = mapping(f"{path} (deleted)", stat=path.stat()).comm(b"later", time=HOUR)
    with path.open("rb") as file:
        path.unlink()
        assert image(built(builder, open_files={str(path): [file.fileno()]})) == b"code"
    session = built(builder, "without")
    assert "deleted before it could be saved" in session.problems[0].message


def test_a_replaced_file_is_reported(built, tmp_path):
    session = built(mapping(put(tmp_path / "x.so", b"code"), stat=tmp_path.stat()))
    assert (image(session), kinds(session)) == (None, ["changed-image"])


def test_the_same_inode_on_another_device_is_another_file(built):
    with tempfile.NamedTemporaryFile(dir="/dev/shm") as file:
        file.write(b"code"), file.flush()
        real = os.stat(file.name)
        other = SimpleNamespace(st_dev=real.st_dev + 1, st_ino=real.st_ino)
        assert image(built(mapping(file.name, stat=real))) == b"code"
        assert image(built(mapping(file.name, stat=other), "other")) is None


def test_a_container_has_its_own_root(built, tmp_path):
    put(tmp_path / "root/bin/sh", library())
    assert image(built(mapping("/bin/sh", build_id=BUILD_ID), root=tmp_path / "root")) == library()


def test_saved_code_is_matched_by_time_or_by_range(built, tmp_path):
    put(tmp_path / "session/images/code.bin", b"firstlater-everyone")
    builder = Builder().trace(b"x").mmap2(100, 5, "//anon", time=1).mmap2(100, 5, "//anon", time=2)
    builder.mmap2(201, 8, "[vdso]", pid=7, time=3).mmap2(300, 5, "//anon", time=4)
    places = [(PID, 100, 5, 1, 0), (PID, 100, 5, 2, 5), (-1, 200, 9, None, 10)]
    saved = [SavedCode(*place, "images/code.bin", offset) for *place, offset in places]
    session = built(builder, saved_code=saved)
    code = [m.image and m.image.read_bytes()[m.image_offset :][: m.len] for m in session.mappings]
    assert code == [b"first", b"later", b"everyone", None]
    assert kinds(session) == ["missing-image"]


def test_our_vdso_serves_only_this_kernel_or_its_build_id(built):
    vdso = own_vdso()
    builder = Builder().trace(b"x").mmap2(HIGH, len(vdso), "[vdso]")
    assert image(built(builder)) == vdso
    builder.features[3] = string(os.uname().nodename.encode())
    assert image(ptcap.extract(builder.file())) is None
    builder.features[4] = string(os.uname().release.encode())
    assert image(ptcap.extract(builder.pipe())) == vdso
    assert image(built(Builder().trace(b"x").mmap2(0xF7F00000, len(vdso), "[vdso]"), "32")) is None
    build_id = bytes.fromhex(build_id_of(vdso))
    builder = Builder().trace(b"x").mmap2(HIGH, len(vdso), "[vdso]", build_id=build_id)
    assert image(ptcap.extract(builder.file())) == vdso


def test_extra_mappings_fill_in_what_perf_dropped(built, tmp_path):
    path = put(tmp_path / "é", b"code")
    extra = [Mapping(PID, PID, addr, 4096, 0, 5, 2, str(path)) for addr in (4096, HIGH)]
    extra = [FoundMapping(m, path.stat().st_dev, path.stat().st_ino) for m in extra]
    builder = mapping(path).comm(b"next", time=5, exec=True)
    session = built(builder, extra_mappings=extra)
    assert [(m.addr, m.image.read_bytes()) for m in session.mappings_at(PID, 2)] == [
        (4096, b"code"),
        (HIGH, b"code"),
    ]
    assert (len(session.mappings), session.mappings_at(PID)) == (2, [])


def test_a_store_shares_an_image_until_the_file_changes(built, tmp_path):
    path = put(tmp_path / "x.so", library())
    (tmp_path / "store").mkdir()

    def saved(name):
        session = built(mapping(path, build_id=BUILD_ID), name, image_store=tmp_path / "store")
        return session.mappings[0].image

    first, second = saved("1"), saved("2")
    assert first.samefile(second)
    assert not first.samefile(path)
    path.write_bytes(library() + b"more")
    assert saved("3").read_bytes() == library() + b"more"
    shutil.rmtree(tmp_path / "store")
    assert saved("4").read_bytes() == library() + b"more"


def test_the_origin_is_recorded(built):
    problems = [Problem("missed-threads", "one"), Problem("size-limit", "two", remedy="three")]
    origin = {"argv": ["./\udcff"], "pid": 5, "returncode": -9, "cpus": [1], "timed_out": True}
    origin["signalled_tid"] = 6
    origin["signalled_tid"] = 6
    session = built(Builder().trace(b"x"), problems=problems, backend="software", **origin)
    assert (session.target._asdict(), session.problems) == (origin, problems)
    assert (session.returncode, session.timed_out, session.complete) == (-9, True, False)
    assert built(Builder().trace(b"x"), "other", problems=problems[:1]).complete


def test_our_own_cut_recording_keeps_its_last_bytes(tmp_path):
    put(tmp_path / "perf.data", Builder().trace(b"12345678" * 4).file(finished=False)[:-12])
    build_session(tmp_path, Origin(backend="perf"))
    session = ptcap.load(tmp_path)
    assert (traces(session), kinds(session)) == ({0: b"12345678" * 2 + b"1234"}, ["unfinished"])


ON_A_SMALL_DISK = """
import contextlib, shutil, sys
from pathlib import Path
from ptcap.reader.build.from_capture import Origin, build_session
source, disk, output = map(Path, sys.argv[1:])
with contextlib.suppress(OSError):
    (disk / "perf.data").write_bytes(source.read_bytes())
build_session(disk, Origin(backend="perf"))
shutil.copytree(disk, output)
"""


def built_on_a_small_disk(tmp_path, builder, kib):
    alone = [tool("unshare"), "--user", "--map-root-user", "--mount"]
    if subprocess.run([*alone, "true"], check=False).returncode:
        missing("mount namespaces are not allowed")
    paths = put(tmp_path / "in", builder.file()), tmp_path / "disk", tmp_path / "out"
    paths[1].mkdir()
    mount = f'mount -t tmpfs -o size={kib}k none "$5" && exec "$@"'
    command = [sys.executable, "-c", ON_A_SMALL_DISK, *paths]
    subprocess.run([*alone, "sh", "-c", mount, "sh", *command], check=True)
    session = ptcap.load(tmp_path / "out")
    assert "disk-full" in kinds(session)
    assert not find_damage(session)
    assert not [problem for problem in session.problems if "perf" in problem.remedy]
    return session


def with_a_large_image(tmp_path, **options):
    builder = Builder(**options)
    builder.mmap2(HIGH, 4096, put(tmp_path / "x.so", library() + bytes(10**6)), build_id=BUILD_ID)
    return builder


@pytest.mark.parametrize("kib", [96, 1024, 2048, 10_000, 12_000, 15_000])
def test_a_full_disk_keeps_the_image_and_what_else_fits(kib, tmp_path):
    trace, builder = noise(12_000_000), with_a_large_image(tmp_path)
    for at in range(0, len(trace), 300_001):
        builder.trace(trace[at : at + 300_001])
    session = built_on_a_small_disk(tmp_path, builder, kib)
    kept = traces(session)[0]
    assert trace.startswith(kept)
    assert session.streams[0].segments[-1].end == len(kept)
    assert bool(image(session)) == (kib > 1024)
    room = kib * 1024 - 10**6 * (kib > 1024)
    assert len(kept) > min(len(trace) - 1, max(room // 4, room - 400_000))
    assert session.complete == (kept == trace) == (kib == 15_000)


def test_on_a_full_disk_it_is_the_oldest_snapshots_that_give_way(tmp_path):
    trace, builder = (
        noise(3_000_000).replace(b"\0", b"x"),
        with_a_large_image(tmp_path, snapshot=True),
    )
    for at in range(0, len(trace), 500_000):
        builder.auxtrace(trace[at : at + 500_000], 0)
    session = built_on_a_small_disk(tmp_path, builder, 3200)
    (stream,) = session.streams
    assert image(session) and not session.complete
    assert trace.endswith(stream.data)
    assert [segment.size for segment in stream.segments[1:]] == [500_000] * 4


@pytest.mark.parametrize("name", ["absent", "text"])
def test_a_wrong_archive_is_refused_before_a_stream_is_used_up(tmp_path, name):
    (tmp_path / "text").write_text("no tarball")
    stream = io.BytesIO(Builder().trace(noise(100)).pipe())
    with pytest.raises(ptcap.FormatError, match="cannot read the archive"):
        ptcap.extract(stream, archive=tmp_path / name)
    assert stream.tell() == 0
