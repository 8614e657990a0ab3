"""Bare PT streams, with the code given beside them."""

import gzip
import io
import json
import re
import shutil
import subprocess
from typing import NamedTuple

import pytest

import ptcap
from ptcap.elf.file import Elf
from ptcap.export import export
from tests.intake.flows import decoded
from tests.judges import libipt
from tests.reader.builder import PSB, Builder, psb_block
from tests.support import build, ptcap_command


class Run(NamedTuple):
    session: ptcap.Session
    trace: bytes
    images: dict  # by name, each as (file, address); the program is first
    flow: object


@pytest.fixture(scope="module")
def run():
    command = [build("export/census.c", "-O2")]
    with ptcap.run(
        command, backend="software", preset="coverage", stdout=subprocess.DEVNULL
    ) as session:
        images = {}
        for m in session.mappings:
            code = Elf.open(m.image).segments[0]
            address = m.addr - m.image_offset - code.vaddr + code.offset
            images[m.filename.rpartition("/")[2]] = m.image, address
        (flow,) = libipt.instructions(session).values()
        yield Run(session, bytes(session.streams[0].data), images, flow)


def ranges_in(message):
    found = re.findall(r"(0x[0-9a-f]+)(?:-(0x[0-9a-f]+))?", message.partition(" ran at ")[2])
    return [range(int(low, 16), int(high or low, 16) + 1) for low, high in found]


def test_the_command_makes_a_session_that_decodes_as_libipt_does(run, tmp_path):
    options = [f"--image={file}:{address:#x}" for file, address in run.images.values()]
    trace = run.session.streams[0].path
    text = ptcap_command("extract", trace, *options, "--cpu-model", "6/85", "-o", tmp_path / "s")
    assert "from a bare stream" in text.stdout
    session = ptcap.load(tmp_path / "s")
    assert decoded(session) == ({1: run.flow}, [])
    assert (session.cpu, session.problems) == (("GenuineIntel", 6, 85, 0), [])
    assert (session.source, session.times, session.checksums.damage()) == ("bare", "none", [])
    assert bytes(session.streams[0].data) == run.trace


@pytest.mark.parametrize("wrap", [bytes, io.BytesIO, lambda b: io.BytesIO(gzip.compress(b))])
def test_one_that_starts_between_psbs_is_a_window(run, wrap):
    start = run.trace.rindex(PSB) - 1001
    with ptcap.extract(wrap(run.trace[start:]), image=run.images.values()) as session:
        flows, gaps = decoded(session)
        assert (gaps, session.streams[0].size) == (["window"], len(run.trace) - start)
        assert flows == libipt.instructions(session) == {1: run.flow[-len(flows[1]) :]}


def test_packets_lists_and_counts_one(run, tmp_path):
    start = run.trace.rindex(PSB) - 7
    (tmp_path / "cut").write_bytes(run.trace[start:])
    listed = json.loads(ptcap_command("packets", tmp_path / "cut", "--json", "--pad").stdout)
    assert [(p["kind"], p["size"]) for p in listed[:2]] == [("skipped", 7), ("PSB", 16)]
    whole = [(p.offset - start, p.kind) for p in ptcap.decode.packets(run.session)]
    assert [(p["offset"], p["kind"]) for p in listed[1:]] == [p for p in whole if p[0] >= 7]
    piped = ptcap_command("packets", "-", "-c", "--json", input=run.trace, text=False, errors=None)
    counts = ptcap.decode.packet_counts(run.session)
    assert json.loads(piped.stdout) == {kind: count._asdict() for kind, count in counts.items()}


def test_a_missing_image_is_told_by_the_addresses_that_ran(run):
    libc = next(m for m in run.session.mappings if "libc" in m.filename)
    others = [image for name, image in run.images.items() if "libc" not in name]
    with ptcap.extract(run.trace, image=others) as session:
        (problem,) = session.problems
        assert problem.kind == "missing-image"
        assert all(libc.addr <= r.start < r.stop <= libc.end for r in ranges_in(problem.message))
        assert f"no image is at {libc.addr:#x}"[:-6] in ptcap_command("report", session.path).stdout
    with ptcap.extract(run.trace) as session:
        assert any(run.flow[0] in part for part in ranges_in(session.problems[0].message))


@pytest.mark.parametrize("error", [0x1000, -0x1000, 1 << 30, 0x40])
def test_a_wrong_address_is_told_with_the_right_one(run, error):
    (file, address), *others = run.images.values()
    with ptcap.extract(run.trace, image=[(file, address + error), *others]) as session:
        problem = session.problems[0]
        assert any(address < part.start < address + 0x4000 for part in ranges_in(problem.message))
        assert f"{file}:{address:#x}" in problem.remedy


def test_images_of_which_none_ran_are_refused(run, tmp_path):
    file, address = run.images["census"]
    with pytest.raises(ptcap.UsageError, match=f"ran at .*, but .*{address:#x}"):
        ptcap.extract(run.trace, tmp_path / "s", image=f"{file}:0x10000")
    assert not list(tmp_path.iterdir())


def test_an_address_that_is_left_out_is_found_or_asked_for(run):
    files = [file for name, (file, _) in run.images.items() if name != "[vdso]"]
    with ptcap.extract(run.trace, image=files) as session:
        assert decoded(session) == ({1: run.flow}, [])
        assert {problem.kind for problem in session.problems} == {"guessed-address"}
    with pytest.raises(ptcap.UsageError, match="does not show where; it ran at 0x"):
        ptcap.extract(run.trace, image=shutil.which("tar"))


def test_page_dumps_and_plain_code(run, tmp_path):
    export("libxdc", run.session, tmp_path / "x")
    with ptcap.extract(run.trace, image=next(tmp_path.glob("x/*.dump"))) as session:
        assert decoded(session) == ({1: run.flow}, [])
    first, *others = run.images.values()
    code = run.session.mappings[0]
    (tmp_path / "a:b").write_bytes(first[0].read_bytes()[code.image_offset :][: code.len])
    with ptcap.extract(run.trace, image=[f"{tmp_path}/a:b:{code.addr:x}", *others]) as session:
        assert decoded(session) == ({1: run.flow}, [])


@pytest.mark.parametrize(
    ("trace", "options", "words"),
    [
        (b"\x06" * 99, {"cpu_model": "6/85"}, "has no PSB"),
        (psb_block(1), {"cpu_model": "skylake"}, "not a CPU model"),
        (psb_block(1), {"image": "/nowhere:0"}, "cannot read the image /nowhere"),
        (psb_block(1), {"image": "/dev/zero:0"}, "Not a regular file"),
        (psb_block(1), {"image": "/bin/sh:start"}, "'start', in /bin/sh:start, is not an address"),
        (psb_block(1), {"image": ["/bin/sh:0", "/bin/ls:0"]}, "both have code at"),
        (Builder().trace(psb_block(1)).file(), {"image": "/bin/sh:0"}, "takes no image="),
        (b"X" + Builder().trace(psb_block(1)).file()[1:], {}, "not a perf.data"),
    ],
    ids=range(8),
)
def test_bad_input(trace, options, words):
    with pytest.raises(ptcap.PtcapError, match=words):
        ptcap.extract(trace, **options)
