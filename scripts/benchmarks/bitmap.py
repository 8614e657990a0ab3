"""The bitmap of a small session, warm.

libxdc is timed beside it if `libxdc.so` can be loaded: name its folder in LD_LIBRARY_PATH.
"""

import ctypes
import os
import subprocess
from array import array
from unittest import mock

import ptcap
from ptcap import decode
from ptcap.export import export
from scripts.benchmarks import format_time, text, verdict
from tests.support import build

PAGE = 4096
RUNS = 40  # for each of the bench's own
# libxdc cannot disassemble AVX-512.
TUNABLES = {"GLIBC_TUNABLES": "glibc.cpu.hwcaps=-AVX512F,-AVX512VL"}
_FETCH = ctypes.CFUNCTYPE(
    ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint64, ctypes.POINTER(ctypes.c_bool)
)


def run(bench):
    targets = {
        "a static parser": ([build("decode/parser.c", "-O2", "-static")], b"PT!"),
        "a dynamic parser": ([build("decode/parser.c", "-O2")], b"PT!"),
        "gzip of 4 KB": (["gzip"], text(4096)),
    }
    options = {"backend": "software", "preset": "coverage", "stdout": subprocess.DEVNULL}
    for number, (name, (argv, data)) in enumerate(targets.items()):
        with mock.patch.dict(os.environ, TUNABLES):
            session = ptcap.run(argv, input=data, output=bench.scratch / str(number), **options)
        _measure(bench, name, session)


def _measure(bench, name, session):
    def bitmap(of=session):
        return decode.coverage(of).bitmap()

    runs, branches = RUNS * bench.runs, decode.coverage(session).edges.total()
    what = f"`coverage(session).bitmap()`, {name} ({branches:,} branches)"
    if peer := _libxdc(session, bench.scratch / f"{session.path.name}.pages"):
        bench.compare(what, bitmap, "libxdc", peer, at_most=5, runs=runs)
    else:
        (seconds,) = bench.times(bitmap, runs=runs)
        bench.row(what, format_time(seconds), target=verdict(seconds * 1e3, 0.5, " ms"))
    (seconds,) = bench.times(lambda: bitmap(ptcap.load(session.path)), runs=runs)
    bench.row("the same, with opening the session and verifying its files", format_time(seconds))


def _libxdc(session, folder):
    """A job that clears libxdc's bitmap and fills it, or None."""
    try:
        library = ctypes.CDLL("libxdc.so")
    except OSError:
        return None
    export("libxdc", session, folder)
    first, last, name, trace = (folder / "traces.txt").read_text().split()[:4]
    dump = ctypes.create_string_buffer((folder / f"{name}.dump").read_bytes())
    addresses = array("Q", (folder / f"{name}.addr").read_bytes())
    pages = {page: ctypes.addressof(dump) + PAGE * index for index, page in enumerate(addresses)}
    data = (folder / trace).read_bytes() + b"\x55"

    @_FETCH
    def fetch(_, address, found):
        found[0] = address & -PAGE in pages
        return pages.get(address & -PAGE)

    ranges = (ctypes.c_uint64 * 8)(int(first, 16), int(last, 16))
    counters = ctypes.create_string_buffer(1 << 16)
    library.libxdc_init.restype = ctypes.c_void_p
    size = ctypes.c_size_t(len(counters))
    decoder = ctypes.c_void_p(library.libxdc_init(ranges, fetch, None, counters, size))

    def job(_alive=(dump, fetch, counters)):
        library.libxdc_bitmap_reset(decoder)
        assert library.libxdc_decode(decoder, data, ctypes.c_size_t(len(data) - 1)) == 0

    job()
    assert any(counters.raw)
    return job
