"""Recordings that several tests read."""

from functools import cache

from tests.decode.programs import record
from tests.support import build


@cache
def switching(case, probes=200, **options):
    return record(build("stacks/switching.cpp", "-O2", "-static"), case, str(probes), **options)
