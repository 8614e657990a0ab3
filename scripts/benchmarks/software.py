"""The software backend, as whole commands.

`valgrind --tool=none` and qemu-user record nothing. qemu-user runs a program's children natively,
so it is left out where those do the work. valgrind is slow, so it runs once, and is left out where
it would take minutes.
"""

import shutil
import subprocess
from typing import NamedTuple

from scripts.benchmarks import PTCAP, PYTHON, format_time, text, verdict

FIB = "def fib(n): return n if n < 2 else fib(n - 1) + fib(n - 2)\nfib({})"
QUERY = (
    "with recursive c(n) as (select 1 union all select n + 1 from c where n < {}) "
    "select sum(n * n % 7) from c"
)
SORTER = """#include <stdio.h>
#include <stdlib.h>
static int compare(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }
int NAME(int count, char **words)
{
    int *numbers = calloc(count, sizeof *numbers);
    for (int i = 0; i < count; i++)
        numbers[i] = atoi(words[i]);
    qsort(numbers, count, sizeof *numbers, compare);
    for (int i = 0; i < count; i++)
        printf("%d\\n", numbers[i]);
}
"""
MAPPER = """#include <sys/mman.h>
int main(void)
{
    for (int i = 0; i < 40000; i++) {
        char *memory = mmap(0, 65536, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        *memory = 1;
        munmap(memory, 65536);
    }
}
"""
CALLER = """#include <stdlib.h>
__attribute__((noipa)) long number(long n) { return n * n; }
__attribute__((noipa)) long string(const char *key) { return *key; }
int main(int argc, char **argv)
{
    for (long i = atol(argv[1]); i > 0; i--)
        argc > 2 ? string(argv[2]) : number(i);
}
"""
MAKEFILE = "CFLAGS = -O2\nmain: main.o $(patsubst %.c,%.o,$(wildcard part*.c))\n"

# The supervisor is the shell's parent.
EXECS = """
resident() { awk '/^VmRSS/ { print $2 * 1024 / 1e6 }' /proc/$PPID/status; }
repeat() { i=0; while [ $((i += 1)) -le $1 ]; do /bin/true; done; }
repeat 500; resident
repeat $0; resident
repeat $0; resident
"""


class Work(NamedTuple):
    name: str
    argv: list
    options: tuple = ()
    peer: str = "native"  # that the targets are set against
    at_most: float | None = None
    empty_at_most: float | None = None
    children: int = 0


def prepare(bench):
    """Write the programs' inputs, and return the works."""
    scratch, quick = bench.scratch, bench.quick
    (scratch / "text").write_bytes(text(500_000 if quick else 5_000_000))
    for name in ("main", *(f"part{n}" for n in range(2 if quick else 8))):
        (scratch / f"{name}.c").write_text(SORTER.replace("NAME", name))
    (scratch / "Makefile").write_text(MAKEFILE)
    (scratch / "mapper.c").write_text(MAPPER)
    subprocess.run(["gcc", "-O2", "-o", scratch / "mapper", scratch / "mapper.c"], check=True)
    script = "for i in $(seq 200); do /bin/true; done"
    compile_one = ["gcc", "-O2", "-c", "-o", scratch / "one.o", scratch / "main.c"]
    lean = ("--lean",)
    return [
        Work("`ls -l /usr/lib`", ["ls", "-l", "/usr/lib"], (), "qemu-user", 2.5),
        Work("`python3 -c pass`", [PYTHON, "-c", "pass"], (), "qemu-user", 1),
        Work("`node -e 1`", ["node", "-e", "1"], (), "qemu-user", 1),
        Work("`sh`, with 200 `/bin/true`", ["sh", "-c", script], (), "native", 8, 12, 200),
        Work("`gcc -O2 -c`, 12 lines", compile_one, at_most=15, children=2),
        Work(
            "`make -j2`, 9 such files, `--cpu all`",
            ["make", "-sBj2", "-C", scratch],
            ("--cpu=all",),
            children=30,
        ),
        Work("`gzip` of 5 MB, `--lean`", ["gzip", "-c", scratch / "text"], lean, at_most=2.5),
        Work(
            "Python's `fib(32)`, `--lean`",
            [PYTHON, "-c", FIB.format(24 if quick else 32)],
            lean,
            at_most=5,
        ),
        Work(
            "A recursive query in `sqlite3`, `--lean`",
            ["sqlite3", ":memory:", QUERY.format(10**4 if quick else 10**6)],
            lean,
            at_most=6,
        ),
        Work("40,000 `mmap` and `munmap`", [scratch / "mapper"], at_most=3),
    ]


def run(bench):
    session, empty = bench.scratch / "session", bench.scratch / "empty-cache"
    record = [PTCAP, "run", "-q", "--backend=software", "-o", session]

    def clear():
        for folder in (session, empty):
            shutil.rmtree(folder, ignore_errors=True)

    for work in prepare(bench):
        if not (program := shutil.which(work.argv[0])):
            continue
        argv = [program, *work.argv[1:]]
        peers = {"native": []}
        if shutil.which("qemu-x86_64") and not work.children:
            peers["qemu-user"] = ["qemu-x86_64"]
        ours = [*record, *work.options, "--", *argv]
        cold = ["env", f"PTCAP_CACHE={empty}", *ours]
        others = ([*peer, *argv] for peer in peers.values())
        warm, unprepared, *theirs = bench.times(ours, cold, *others, before=clear)
        times = dict(zip(peers, theirs, strict=True))
        if shutil.which("valgrind") and work.children < 10:
            valgrind = ["valgrind", "--tool=none", "--trace-children=yes", *argv]
            (times["valgrind"],) = bench.times(valgrind, runs=1, warm_up=False)
        report(bench, work, warm, unprepared, times)
    values(bench, record, clear)
    memory(bench, record, clear)


def report(bench, work, warm, cold, peers):
    """A row for each state of the cache, with its ratio to each peer."""
    beside = "; ".join(f"{name}: {format_time(theirs)}" for name, theirs in peers.items())
    for what, ours, at_most in (
        (work.name, warm, work.at_most),
        ("with an empty cache", cold, work.empty_at_most),
    ):
        ratios = "; ".join(f"{ours / theirs:.3g}" for theirs in peers.values())
        target = (
            verdict(ours / peers[work.peer], at_most, f" times {work.peer}")
            if work.peer in peers
            else ""
        )
        bench.row(what, format_time(ours), beside, ratios, target)
        beside = ""


def values(bench, record, clear):
    """What `--values` adds to the whole command, for each call."""
    source, program = bench.scratch / "caller.c", bench.scratch / "caller"
    source.write_text(CALLER)
    subprocess.run(["gcc", "-O2", "-g", "-o", program, source], check=True)
    count = 200_000 if bench.quick else 10_000_000
    for name, *key in (["number"], ["string", "customer/12345"]):
        argv = ["--", program, count, *key]
        with_values = [*record, "--values", name, *argv]
        ours, plain = bench.times(with_values, [*record, *argv], before=clear)
        cost = (ours - plain) / count * 1e9
        what = f"`--values`, for each call with a {name} and a result"
        beside = f"{count:,} calls: {format_time(ours)}; without: {format_time(plain)}"
        bench.row(what, f"{cost:.0f} ns", beside, "", verdict(cost, 50, " ns"))


def memory(bench, record, clear):
    small, large = bench.scratch / "text", bench.scratch / "large"
    large.write_bytes(small.read_bytes() * 10)
    for what, path in (("5 MB", small), ("50 MB", large)):
        clear()
        bench.memory(f"Peak memory, `gzip` of {what}", [*record, "--", "gzip", "-kf", path])
    count = 100 if bench.quick else 5000
    for options in ([], ["--lean"]):
        clear()
        script = [*record, *options, "--", "sh", "-c", EXECS, str(count)]
        first, before, after = map(float, subprocess.check_output(list(map(str, script))).split())
        what = " ".join([f"The supervisor's memory after {2 * count + 500:,} execs", *options])
        earlier = f"after 500: {first:.1f} MB; after {count + 500:,}: {before:.1f} MB"
        bench.row(what, f"{after:.1f} MB", earlier)
