"""The fuzzers' targets keep working: each runs on its own seeds, with no fuzzer."""

import importlib

import pytest

from tests.support import ROOT

TARGETS = sorted(path.stem for path in ROOT.glob("scripts/fuzzers/[a-z]*.py"))


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_takes_its_seeds(name, monkeypatch):
    target = importlib.import_module(f"scripts.fuzzers.{name}")
    seeds = list(target.seeds())
    assert seeds
    for seed in seeds:
        target.run(seed)
    monkeypatch.setattr(target, "is_chosen", lambda data, one_in: True, raising=False)
    for seed in seeds:
        target.run(seed)


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("tests/fixtures/fuzzed/*")), ids=lambda path: path.name
)
def test_an_input_that_once_found_a_fault(path):
    target = importlib.import_module(f"scripts.fuzzers.{path.name.partition('-')[0]}")
    assert target.run(path.read_bytes()) is None  # the target asserts what must hold
