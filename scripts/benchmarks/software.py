"""The software backend, as whole commands.

`valgrind --tool=none` and qemu-user record nothing.
"""

import shutil

from scripts.benchmarks import PTCAP, PYTHON, format_time, text, verdict


def run(bench):
    small, large = bench.scratch / "small.txt", bench.scratch / "large.txt"
    small.write_bytes(text(500_000 if bench.quick else 5_000_000))
    large.write_bytes(small.read_bytes() * 10)
    session = bench.scratch / "session"
    record = [PTCAP, "run", "-q", "--backend=software", "-o", session, "--"]
    peers = {
        "native": [],
        "callgrind": ["valgrind", "--tool=callgrind", "--callgrind-out-file=/dev/null"],
        "`valgrind --tool=none`": ["valgrind", "--tool=none"],
        "qemu-user": ["qemu-x86_64"],
    }
    peers = {name: peer for name, peer in peers.items() if not peer or shutil.which(peer[0])}
    commands = {
        "`gzip` of 5 MB": ([shutil.which("gzip"), "-c", small], {"native": 4}),
        "`python3 -c pass`": ([PYTHON, "-c", "pass"], {"callgrind": 1}),
        "`ls -l /usr/lib`": ([shutil.which("ls"), "-l", "/usr/lib"], {"callgrind": 2}),
    }

    def clear():
        shutil.rmtree(session, ignore_errors=True)

    for what, (command, targets) in commands.items():
        jobs = [[*prefix, *command] for prefix in (record, *peers.values())]
        ours, *others = bench.times(*jobs, before=clear)
        for name, theirs in zip(peers, others, strict=True):
            ratio, beside = ours / theirs, f"{name}: {format_time(theirs)}"
            target = verdict(ratio, targets.get(name))
            bench.row(what, format_time(ours), beside, f"{ratio:.2f}", target)
    for what, path in (("5 MB", small), ("50 MB", large)):
        clear()
        bench.memory(f"Peak memory, `gzip` of {what}", [*record, "gzip", "-kf", path])
