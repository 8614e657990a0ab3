"""Configs, sizes and refusals, for CPUs of several generations."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptcap import UnavailableError, UsageError
from ptcap.capture.hardware.plan import Plan
from ptcap.capture.hardware.ring_sizes import Demand
from ptcap.capture.hardware.sampling import Sampling, on_cpu
from ptcap.capture.host.pmu import Pmu
from ptcap.capture.options import parse_options
from tests.virtual_pmu.sysfs import build_sysfs

BROADWELL = {"psb_cyc": 0, "mtc": 0, "ip_filtering": 0, "num_address_ranges": 0}
BROADWELL |= {"mtc_periods": 0, "cycle_thresholds": 0, "psb_periods": 0, "topa_multiple_entries": 0}
NEWER = {"ptwrite": 1, "power_event_trace": 1, "event_trace": 1, "tnt_disable": 1}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    def plan(caps, **options):
        monkeypatch.setenv("SYSFS_PATH", str(build_sysfs(tmp_path / "sys", caps)))
        return Plan.of(Pmu.read(), parse_options(options, "run"))

    return plan


@pytest.mark.parametrize(
    ("caps", "options", "bits", "event"),
    [
        ({}, {}, 0x300E601, "intel_pt//u"),
        (BROADWELL, {}, 0x2401, "intel_pt//u"),
        (BROADWELL, {"buffer_size": "8M"}, 0x2401, "intel_pt//u"),
        (BROADWELL, {"preset": "timing"}, 0x2401, "intel_pt//u"),
        (BROADWELL, {"preset": "coverage"}, 0x2801, "intel_pt/tsc=0,noretcomp=1/u"),
        ({"mtc_periods": 0x240, "psb_periods": 0x7}, {}, 0x201A601, "intel_pt//u"),
        ({"mtc_periods": 0x244}, {"preset": "timing"}, 0x300A603, "intel_pt/cyc=1/u"),
        ({}, {"pt": " cyc , cyc_thresh=0xd,"}, 0x368E603, "intel_pt/cyc=1,cyc_thresh=13/u"),
        (NEWER, {"pt": "ptw,notnt"}, 1 << 55 | 0x300F601, "intel_pt/ptw=1,notnt=1/u"),
        ({}, {"sample": "cycles"}, 0xE601, "intel_pt/psb_period=0/u"),
        ({}, {"last": "4K", "pt": "psb_period=0"}, 0xE601, "intel_pt/psb_period=0/u"),
    ],
)
def test_configs(plan, caps, options, bits, event):
    config = plan(caps, **options).config
    assert (config.bits, config.event(kernel=False)) == (bits, event)


@pytest.mark.parametrize(
    ("caps", "options", "message"),
    [
        ({}, {"backend": "quantum"}, "choose auto, perf, direct, software"),
        ({}, {"pt": "colour"}, "no PT term 'colour'; choose from branch, cyc"),
        ({}, {"pt": "cyc=/"}, "is not a PT term"),
        ({}, {"pt": "cyc=2"}, "cyc cannot be 2.*choose 0, 1"),
        ({}, {"pt": "mtc_period=4"}, "choose 0, 3, 6, 9"),
        ({"mtc_periods": 0x8}, {"pt": "mtc_period=0"}, "choose 3$"),
        ({}, {"pt": "psb_period=6"}, "choose 0, 1, 2, 3, 4, 5"),
        ({}, {"pt": "pt=0"}, "would turn the other terms off"),
        (NEWER, {"pt": "fup_on_ptw"}, "without ptw"),
        (BROADWELL, {"pt": "cyc"}, "lacks psb_cyc"),
        (BROADWELL, {"filter": "main"}, "cannot filter by address"),
        ({}, {"filter": ["a", "b", "c"]}, "needs 3 address ranges, and this CPU has only 2"),
        ({}, {"last": "31K"}, "at least 32 KiB, or pass pt=.psb_period=0"),
        (BROADWELL, {"last": "3K"}, "at least 4 KiB$"),
        ({}, {"last": "2G"}, "at most 1 GiB"),
        (BROADWELL, {"last": "5M"}, "at most 4 MiB"),
        ({}, {"buffer_size": "4K"}, "give at least 8 KiB"),
        ({}, {"sample": "cycles/size=16K/", "buffer_size": "8K"}, "give at least 16 KiB"),
        ({}, {"sample": "cycles", "pt": "psb_period=3"}, "no place to start"),
        ({}, {"sample": "cycles/size=64K/"}, "at most 60 KiB"),
        ({}, {"sample": "cycles/period=1,freq=1/"}, "both a period and a freq"),
        ({}, {"sample": "cycles/period=1k/"}, "whole number"),
        ({}, {"sample": "cycles/freq=0/"}, "does not understand"),
        ({}, {"sample": "a},{b"}, "is not an event"),
        ({}, {"sample": ""}, "is not an event"),
    ],
)
def test_refusals(plan, caps, options, message):
    with pytest.raises(UsageError, match=message):
        plan(caps, **options)


def test_events_to_sample():
    assert Sampling.parse("branch-misses:u").code == (0, 5)
    assert Sampling.parse("r1c2/aux-sample-size=8192/u") == ("r1c2", 0, 1000, 8192)
    assert Sampling.parse("r1c2").code == (4, 0x1C2)


def test_each_kind_of_core_samples_with_its_own_counters(tmp_path, monkeypatch):
    root = build_sysfs(tmp_path / "sys", {})
    monkeypatch.setenv("SYSFS_PATH", str(root))
    for name, number, cpus in (("cpu_core", 4, "0-1,4"), ("cpu_atom", 10, "2-3")):
        core = root / "bus/event_source/devices" / name
        core.unlink(missing_ok=True)  # a link to this machine's own
        core.mkdir()
        (core / "type").write_text(f"{number}\n")
        (core / "cpus").write_text(f"{cpus}\n")

    def configs(event):
        attr = Sampling.parse(event).attr(kernel=False)
        return [on_cpu(attr, cpu, Pmu.read()).config for cpu in (-1, 1, 3, 4)]

    assert configs("branch-misses") == [5, 4 << 32 | 5, 10 << 32 | 5, 4 << 32 | 5]
    assert configs("page-faults") == [2] * 4


@given(
    wide=st.booleans(),
    busy=st.integers(1, 300),
    idle=st.integers(0, 300),
    aux=st.none() | st.integers(8192, 1 << 30),
    budget=st.none() | st.integers(0, 1 << 32),
)
def test_sizes_fit_the_budget_and_are_rings_that_the_kernel_takes(wide, busy, idle, aux, budget):
    demand = Demand(busy, idle, aux, None, 0, 12288, machine_wide=wide)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ptcap.capture.host.locked_memory.budget", lambda: budget)
        try:
            choices = demand.choices()
        except UnavailableError:
            assert budget < (busy + idle) * (4096 + 16384 + 2 * (aux or 4096)) + 12288
            return
    assert choices == sorted(choices, key=lambda sizes: sizes[::-1], reverse=True)
    for sizes in choices:
        assert budget is None or demand.total(sizes) <= budget
        assert sizes.data.bit_count() == sizes.aux.bit_count() == 1
        assert sizes.aux >= (aux or 8192)
