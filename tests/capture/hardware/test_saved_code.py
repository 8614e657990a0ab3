"""Code that is in no file: what a program generates, and the kernel's."""

import ctypes
import mmap
import os
import struct
import subprocess

import pytest

from ptcap.capture.hardware.watch.generated_code import GeneratedCode
from ptcap.capture.hardware.watch.kernel_code import Kernel
from ptcap.capture.target import procfs
from ptcap.elf.jit_logs import read_jitdump
from tests.capture.hardware.rig import kinds, steps
from tests.capture.host.mocks import mock_machine
from tests.support import build, tool

RWX = mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC


def code_at(session, address, size):
    (mapping,) = [m for m in session.mappings if m.addr <= address < m.end]
    start = mapping.image_offset + address - mapping.addr
    return mapping.image.read_bytes()[start : start + size]


@pytest.mark.parametrize(
    ("backend", "ending", "status"), [("perf", ("end", 7), 7), ("direct", ("end", "crash"), 139)]
)
def test_generated_code_is_saved_as_it_is_at_the_exit(rig, ending, status):
    target = steps("generate", 0, "traced", "is", "in", "thread", "generate", 0x1234, *ending)
    session = rig.record(target=target, status=status)
    assert code_at(session, int(rig.last.stdout.split()[0], 16), 6) == b"\xb8\x34\x12\0\0\xc3"
    assert session.problems == []


def test_generated_code_of_a_child(rig):
    session = rig.record(target=steps("in", "process", "generate", 9, "traced", "is"))
    assert code_at(session, int(rig.last.stdout, 16), 6) == b"\xb8\x09\0\0\0\xc3"


def test_leak_sanitizer_still_works(rig):
    program = build("hardware/steps.c", "-ldl", "-fsanitize=leak")
    session = rig.record(target=[program, "generate", 3, "reach", 50_000_000])
    assert "LeakSanitizer" not in rig.last.stderr
    assert kinds(session) <= {"missing-image"}


@pytest.fixture
def generated(tmp_path):
    return GeneratedCode(tmp_path, lambda: None)


def area_of(memory):
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    areas = procfs.executable_areas(os.getpid())
    return next(area for area in areas if area.start <= address < area.end)


def saved(generated, address, size):
    (code,) = [c for c in generated.saved_code if c.addr <= address < c.addr + c.len]
    with open(code.file, "rb") as file:
        return os.pread(file.fileno(), size, address - code.addr)


@pytest.mark.parametrize(("second", "changed"), [(b"\x90\xc3\x90\xc3", False), (b"\xc3", True)])
def test_code_outlives_its_mapping_and_a_rewrite_is_reported(generated, second, changed):
    code = generated
    with mmap.mmap(-1, 1 << 30, prot=RWX) as memory:
        area = area_of(memory)
        code.notice(os.getpid(), area)
        for version in (b"\x90\xc3\xcc", second):
            memory[8192 : 8192 + len(version)] = version
            code.copy(os.getpid())
    code.finish()
    assert saved(generated, area.start + 8192, len(second)) == second
    assert [f"{area.start + 8192:#x}" in p.message for p in code.problems] == [True] * changed
    assert sum(os.stat(code.file).st_blocks for code in generated.saved_code) * 512 < 1 << 20


def dump_of(*loads):
    dump = struct.pack("<IIII4xIQQ", 0x4A695444, 1, 40, 62, 1, 0, 0)
    for index, (address, code) in enumerate(loads):
        body = struct.pack("<IIQQQQ", 1, 1, address, address, len(code), index) + b"name\0" + code
        dump += struct.pack("<IIQ", 2, 20, 0) + b"skip"
        dump += struct.pack("<IIQ", 0, 16 + len(body), 0) + body
    return dump


def test_a_jitdump_gives_code_that_was_gone_before_it_could_be_read(rig):
    session = rig.record(target=[*steps("dump", rig.directory)])
    assert code_at(session, int(rig.last.stdout, 16), 6) == b"\xb8\x2a\0\0\0\xc3"
    (dump,) = rig.directory.glob("jit-*.dump")
    (marker,) = [mapping for mapping in session.mappings if mapping.filename == str(dump)]
    assert marker.image.read_bytes().startswith(dump.read_bytes())
    assert session.problems == []


def test_a_jitdump_that_is_cut_anywhere_gives_its_whole_records():
    loads = [(0x1000, b"\0\x90\xc3"), (0x2000, b"\xc3")]
    dump, first = dump_of(*loads), len(dump_of(loads[0]))
    for size in range(len(dump) + 1):
        assert [(load.address, load.code) for load in read_jitdump(dump[:size])] == loads[
            : (size >= first) + (size == len(dump))
        ]
    assert not list(read_jitdump(dump[:40] + bytes(64)))


KALLSYMS = "ffffffff81000000 T _text\nffffffff81000010 T _stext\nffffffff81000100 T _etext"


def test_the_kernels_text_and_modules_are_cut_out_of_kcore(tmp_path, monkeypatch):
    modules = "fat 32 1 vfat, Live 0xffffffffc0000040 (O)"
    mock_machine(monkeypatch, tmp_path, {"proc/kallsyms": KALLSYMS, "proc/modules": modules})
    kcore = struct.pack(
        "<16sHHIQQQI6H", b"\x7fELF\2\1\1", 4, 62, 1, 0, 64, 0, 0, 64, 56, 2, 0, 0, 0
    )
    kcore += struct.pack("<II6Q", 1, 7, 4096, 0xFFFFFFFF81000000, 0, 4096, 4096, 1)
    kcore += struct.pack("<II6Q", 1, 7, 8192, 0xFFFFFFFFC0000000, 0, 4096, 4096, 1)
    memory = os.urandom(8192)
    (tmp_path / "proc/kcore").write_bytes(kcore.ljust(4096, b"\0") + memory)
    found = Kernel().save(tmp_path)

    listing = subprocess.check_output([tool("readelf"), "-lW", found.kcore], text=True)
    loads = [line.split()[1:5] for line in listing.splitlines() if "LOAD" in line]
    copy = found.kcore.read_bytes()
    assert {
        int(at, 16): copy[int(offset, 16) :][: int(size, 16)] for offset, at, _, size in loads
    } == {
        0xFFFFFFFF81000000: memory[:256],
        0xFFFFFFFFC0000040: memory[4096 + 64 : 4096 + 96],
    }
    assert found.kallsyms.read_text().strip() == KALLSYMS
    assert (found.problems, found.kcore.stat().st_mode & 0o077) == ((), 0)


def test_a_modules_text_ends_where_anything_else_begins(tmp_path, monkeypatch):
    """As from Linux 6.4: the sizes count data that lies elsewhere."""
    modules = [("a", 0x9000, 0x1000), ("b", 0x9000, 0x4000), ("c", 0x2000, 0x20000)]
    named = [(0x1010, "t", "a"), (0x4010, "T", "b"), (0x5010, "t", "b"), (0x7000, "d", "a")]
    base = 0xFFFFFFFFC0000000
    files = {
        "proc/modules": "\n".join(f"{m} {size} 0 - Live {base + at:#x}" for m, size, at in modules),
        "proc/kallsyms": KALLSYMS + "".join(f"\n{base + at:x} {k} f\t[{m}]" for at, k, m in named),
    }
    mock_machine(monkeypatch, tmp_path, files)
    assert [text.size for text in Kernel().texts[1:]] == [0x3000, 0x3000, 0x2000]


@pytest.mark.parametrize(
    ("symbols", "cause"),
    [(KALLSYMS, "/proc/kcore"), (f"{0:016} T _text\n{0:016} T _etext", "hides its addresses")],
)
def test_a_kernel_that_cannot_be_read_is_a_problem(tmp_path, monkeypatch, symbols, cause):
    mock_machine(monkeypatch, tmp_path, {"proc/kallsyms": symbols})
    found = Kernel().save(tmp_path)
    assert [(p.kind, cause in p.message) for p in found.problems] == [("missing-kernel", True)]
    assert found.kcore is None
