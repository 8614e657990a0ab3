"""Sessions that come from elsewhere: altered, holding links, or extracted again."""

import json
import os
import shutil
import subprocess
import sys

import pytest

import ptcap
from ptcap import decode
from ptcap.export import FORMATS, export
from tests.decode.programs import program, record
from tests.support import ptcap_command

SECRET = b"a file outside the session"


@pytest.fixture(scope="module")
def original():
    return record(program("parser.c", "-static"), input=b"abc")


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original.path, tmp_path / "copy")


def alter_main(session, copy):
    """Make `main` return at once."""
    main = next(e.function for e in decode.profile(session).functions if e.function.name == "main")
    (image,) = copy.glob("images/*-parser")
    with image.open("r+b") as file:
        file.seek(main.offset)
        file.write(b"\xc3")
    return f"images/{image.name}"


def alter_trace(session, copy):
    """Replace a TSC, which leaves a trace that decodes with no gap."""
    packet = [packet for packet in decode.packets(session) if packet.kind == "TSC"][-1]
    with (copy / packet.stream).open("r+b") as file:
        file.seek(packet.offset)
        file.write(bytes(packet.size))
    return packet.stream


def alter_maps(_, copy):
    maps = json.loads((copy / "maps.json").read_text())
    maps[0]["filename"] = "/another"
    (copy / "maps.json").write_text(json.dumps(maps))
    return "maps.json"


@pytest.mark.parametrize("alter", [alter_main, alter_trace, alter_maps])
def test_every_view_of_an_altered_session_says_so(original, copy, alter):
    name, session = alter(original, copy), ptcap.load(copy)
    for view in (decode.calls, decode.blocks, decode.instructions):
        assert "altered" in {event.kind for event in view(session) if type(event) is decode.Gap}
    assert "altered" in decode.profile(session).gaps.counts
    assert "altered" in decode.coverage(session).gaps.counts
    with pytest.warns(UserWarning, match=name):
        decode.addresses(session)
    for command in ("report", "history"):
        assert f"-file: {name} has" in ptcap_command(command, copy).stdout
        assert name in json.loads(ptcap_command(command, copy, "--json").stdout)["missing"][0]


@pytest.mark.parametrize("format", sorted(FORMATS.keys() - {"libxdc"}))
def test_every_export_of_an_altered_session_says_so(original, copy, format):
    name = alter_trace(original, copy)
    assert name in export(format, copy, copy.parent / "out").notes[0]


def test_packets_of_an_altered_trace_say_so(original, copy):
    name = alter_trace(original, copy)
    assert f"altered-file: {name}" in ptcap_command("packets", copy, "--count").stderr


def test_a_damaged_session_does_not_spoil_the_next(original, copy):
    alter_main(original, copy)
    script = (
        "import sys, ptcap\n"
        "for path in sys.argv[1:]: profile = ptcap.decode.profile(ptcap.load(path))\n"
        "print(profile.instructions, bool(profile.gaps))"
    )
    said = subprocess.check_output([sys.executable, "-c", script, copy, original.path], text=True)
    assert said.split() == [str(decode.profile(original).instructions), "False"]


def link_out(copy, pattern):
    """Move a file or a folder out of the session, and leave a link to it."""
    path = next(copy.glob(pattern), copy / pattern)
    outside = copy.parent / "outside"
    path.rename(outside) if path.exists() else outside.touch()
    path.symlink_to(outside)
    return outside


@pytest.mark.parametrize(
    "pattern", ["images/*-parser", "images", "images/kallsyms", "images/kcore"]
)
def test_no_export_copies_what_a_link_leads_to(copy, pattern):
    outside = link_out(copy, pattern)
    for file in outside.iterdir() if outside.is_dir() else [outside]:
        file.write_bytes(file.read_bytes() + SECRET)
    for format in ("perf", "lldb", "ptxed"):
        files = export(format, copy, copy.parent / format).files
        assert not [file for file in files if SECRET in file.read_bytes()]
    if not pattern.startswith("images/k"):
        assert "leads out of the session" in ptcap_command("verify", copy, status=1).stdout


@pytest.mark.parametrize(
    "pattern", ["session.json", "maps.json", "tasks.json", "sideband.data", "trace", "trace/*"]
)
def test_no_other_file_is_read_through_a_link(copy, pattern):
    link_out(copy, pattern)
    with pytest.raises(ptcap.SessionError, match="leads out of the session"):
        export("perf", copy, copy.parent / "out")


def test_a_link_to_the_session_or_within_it_is_followed(original, copy):
    (image,) = copy.glob("images/*-parser")
    image.rename(copy / "moved")
    image.symlink_to("../moved")
    (copy.parent / "link").symlink_to(copy)
    profile = decode.profile(ptcap.load(copy.parent / "link"))
    assert (profile.instructions, bool(profile.gaps)) == (
        decode.profile(original).instructions,
        False,
    )


def test_a_fifo_in_place_of_a_file_is_never_opened(copy):
    (image,) = copy.glob("images/*-parser")
    image.unlink()
    os.mkfifo(image)
    assert "Not a regular file" in ptcap_command("report", copy, timeout=120).stdout


@pytest.mark.parametrize("route", ["whole", "cut", "exported"])
def test_a_software_trace_stays_one_when_it_is_extracted(original, tmp_path, route):
    source = export("perf", original, tmp_path / "e") if route == "exported" else original
    data = (source.path / "perf.data").read_bytes()
    if route == "cut":  # before the features, which name the processor
        data = data[: int.from_bytes(data[40:48], "little") + int.from_bytes(data[48:56], "little")]
    session = ptcap.extract(data, tmp_path / "again")
    assert (session.is_hardware, session.times) == (False, "inflated")
    assert not decode.has_hardware_time(session)
    assert "software trace" in ptcap_command("report", session.path).stdout.splitlines()[0]
    assert "overhead" in ptcap_command("packets", session.path, "-n1").stderr


def test_equal_snapshots_of_a_software_trace_are_not_taken_for_a_repeat(tmp_path):
    first = record(program("parser.c", "-static"), input=b"abc", last="64k", preset="coverage")
    again = ptcap.extract(first.path / "perf.data")
    assert [s.segments for s in again.streams] == [s.segments for s in first.streams]
