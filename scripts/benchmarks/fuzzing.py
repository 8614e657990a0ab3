"""Fuzzing, in runs a second, beside AFL++ on an instrumented build of the same source.

afl-fuzz has the same seed and the same seconds for both builds, start-up included.
`ForkServer.run` replays the queue that it has made with the instrumented one.
"""

import itertools
import os
import struct
import subprocess
import sys
import time
import zlib

import ptcap
from tests.judges import afl
from tests.support import PROGRAMS, tool

FUNCTION = "LLVMFuzzerTestOneInput"
XML = b'<?xml version="1.0"?><!DOCTYPE a [<!ENTITY e "x">]><a b="c"><d>&e;</d><![CDATA[f]]></a>'


def png():
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(bytes([y % 5, *range(y, y + 48)]) for y in range(16))
    header = b"IHDR" + struct.pack(">2I5B", 16, 16, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        map(chunk, [header, b"IDAT" + zlib.compress(rows), b"IEND"])
    )


# Each with its seed, its compiler's flags and its filter.
PROGRAMS_TO_FUZZ = {
    "a tiny parser": ("parser.c", b"hello, world", [], []),
    "stb_image": ("images.c", png(), ["-lm"], []),
    # The system's library has no source here, so AFL++ gets no edges from it, and runs it natively.
    "libxml2": ("xml.c", XML, ["-I/usr/include/libxml2", "-lxml2"], ["libxml2"]),
}


def run(bench):
    if "AFL_SKIP_BIN_CHECK" in afl.variables() | dict(os.environ):
        sys.exit("AFL_SKIP_BIN_CHECK would hide AFL's persistent mode: unset it, or reinstall")
    seconds = 1 if bench.quick else 5
    for what, (source, seed, flags, libraries) in PROGRAMS_TO_FUZZ.items():
        plain = compile_with("clang-14", bench.scratch / f"{source}-plain", source, *flags)
        for persistent in (None, FUNCTION):
            folder = bench.scratch / f"{source}-{persistent}"
            driver = ["-DNO_MAIN", "-fsanitize=fuzzer"] if persistent else []
            built = compile_with("afl-clang-fast", f"{folder}-afl", source, *flags, *driver)
            theirs, finds = rate_of_afl(folder / "theirs", seed, seconds, [built])
            options = [f"--filter={name}" for name in libraries]
            options += [f"--persistent={persistent}"] if persistent else []
            ours, _ = rate_of_afl(
                folder / "ours", seed, seconds, ["ptcap", "afl", *options, "--", plain]
            )
            mode = ", persistent" if persistent else ""
            compare(bench, f"`ptcap afl`, {what}{mode}", ours, theirs)
            queue = [path.read_bytes() for path in sorted(finds.glob("queue/id*"))]
            with ptcap.ForkServer([plain], filter=libraries, persistent=persistent) as server:
                ours = rate_of_runs(server, queue, seconds / 4)
            compare(bench, f"`ForkServer.run`, {what}{mode}", ours, theirs)


def compile_with(compiler, program, source, *flags):
    command = [tool(compiler), "-O2", "-o", program, PROGRAMS / "fuzzing" / source, *flags]
    subprocess.run(command, capture_output=True, check=True)
    return program


def rate_of_afl(folder, seed, seconds, command):
    statistics, finds = afl.fuzz(folder, [seed], ["-V", seconds], command)
    return float(statistics["execs_per_sec"]), finds


def rate_of_runs(server, inputs, seconds):
    for data in inputs:
        server.run(data)
    start = time.perf_counter()
    for count, data in enumerate(itertools.cycle(inputs), 1):
        server.run(data)
        if (elapsed := time.perf_counter() - start) > seconds:
            return count / elapsed
    raise ValueError("there are no inputs")


def compare(bench, what, ours, theirs):
    target = "at least 0.33" + ("" if ours >= theirs / 3 else ": **missed**")
    bench.row(what, f"{ours:,.0f}", f"AFL++: {theirs:,.0f}", f"{ours / theirs:.2f}", target)
