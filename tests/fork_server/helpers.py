"""The programs that these tests fuzz, and the bitmaps that full recordings give for them."""

import os
import random

import psutil

import ptcap
from ptcap import decode
from tests.support import build

FUNCTION = "LLVMFuzzerTestOneInput"


def parser(*flags):
    return build("fuzzing/parser.c", *flags)


def deeds():
    return build("fuzzing/deeds.c")


def server(argv, **options):
    return ptcap.ForkServer(argv, **{"backend": "software", "timeout": 60, "cpu": "all"} | options)


def seeded_inputs(count):
    chance = random.Random(1)
    return [chance.randbytes(chance.choice([0, 3, 40, 4000])) for _ in range(count)]


def edges_within(session, *files):
    names = {os.path.basename(file) for file in files}
    edges = decode.coverage(session).edges
    for edge in list(edges):
        if not {edge.image.name, edge.target_image.name} <= names:
            del edges[edge]
    return edges


def edges_before_main(argv, **options):
    with ptcap.run(argv, backend="software", trigger="main", last="16M", **options) as session:
        return edges_within(session, argv[0])


def bitmap_of(edges):
    return decode.Coverage(edges=edges).bitmap()


def processes_of(program):
    """Those that descend from us, wherever they have been adopted."""
    found = []
    for process in psutil.Process().children(recursive=True):
        try:
            if process.name() == program.name:
                found.append(process)
        except psutil.NoSuchProcess:
            continue
    return found
