"""A tree of links to /sys, with an intel_pt PMU added."""

from pathlib import Path

FORMAT = {
    "pt": "0", "cyc": "1", "pwr_evt": "4", "fup_on_ptw": "5", "mtc": "9", "tsc": "10",
    "noretcomp": "11", "ptw": "12", "branch": "13", "mtc_period": "14-17",
    "cyc_thresh": "19-22", "psb_period": "24-27", "event": "31", "notnt": "55",
}  # fmt: skip

# A Skylake-like part.
CAPS = {
    "max_subleaf": 1, "cr3_filtering": 1, "psb_cyc": 1, "ip_filtering": 1, "mtc": 1,
    "ptwrite": 0, "power_event_trace": 0, "event_trace": 0, "tnt_disable": 0,
    "topa_output": 1, "topa_multiple_entries": 1, "single_range_output": 1,
    "output_subsys": 0, "payloads_lip": 0, "num_address_ranges": 2,
    "mtc_periods": 0x249, "cycle_thresholds": 0x3FFF, "psb_periods": 0x3F,
}  # fmt: skip


def build_sysfs(root, changed_caps):
    """Create the tree at `root`, and return `root`."""
    if unknown := changed_caps.keys() - CAPS.keys():
        raise ValueError(f"unknown capabilities: {', '.join(sorted(unknown))}")
    caps = CAPS | changed_caps
    real, mock = Path("/sys"), root
    for own in ("bus", "event_source", "devices", "intel_pt"):
        mock.mkdir()
        for entry in real.iterdir():
            if entry.name != own:
                (mock / entry.name).symlink_to(entry)
        real, mock = real / own, mock / own
    taken = [int(path.read_text()) for path in real.parent.glob("*/type")]
    files = {
        "type": max([7, *taken]) + 1,
        "nr_addr_filters": caps["num_address_ranges"],
        "max_nonturbo_ratio": 12,
        "tsc_art_ratio": "100:2",
        **{f"format/{name}": f"config:{bits}" for name, bits in FORMAT.items()},
        **{f"caps/{name}": f"{value:x}" for name, value in caps.items()},
    }
    for name, value in files.items():
        (mock / name).parent.mkdir(parents=True, exist_ok=True)
        (mock / name).write_text(f"{value}\n")
    return root
