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
