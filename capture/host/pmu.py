"""The intel_pt PMU, as sysfs describes it."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ptcap.capture.host import machine
from ptcap.capture.host.diagnosis import explain_missing_pmu


class Field(NamedTuple):
    """The place of a term in perf_event_attr.config."""

    shift: int
    width: int

    @classmethod
    def parse(cls, text: str) -> Field:
        """From a file in format/, such as `config:14-17`."""
        low, _, high = text.partition(":")[2].partition("-")
        return cls(int(low), int(high or low) - int(low) + 1)

    @property
    def mask(self) -> int:
        return (1 << self.width) - 1 << self.shift


@dataclass(frozen=True)
class Pmu:
    type: int
    format: dict[str, Field]  # lists every term that the kernel knows, supported or not
    caps: dict[str, int]
    max_nonturbo_ratio: int
    tsc_ctc_ratio: tuple[int, int]
    shared_with_guests: bool  # KVM's host-guest mode, in which events must exclude guests
    core_types: dict[int, int]  # on a hybrid machine, the type of each CPU's own PMU of counters

    @classmethod
    def read(cls) -> Pmu:
        """Raises UnavailableError if there is none."""
        if not machine.has_pmu():
            raise explain_missing_pmu()
        home = Path(machine.pmu_directory()).absolute()

        def text(path: Path) -> str:
            return machine.read(str(path))

        numerator, _, denominator = text(home / "tsc_art_ratio").partition(":")
        return cls(
            type=int(text(home / "type")),
            format={path.name: Field.parse(text(path)) for path in home.glob("format/*")},
            caps={path.name: int(text(path), 16) for path in sorted(home.glob("caps/*"))},
            max_nonturbo_ratio=int(text(home / "max_nonturbo_ratio") or 0),
            tsc_ctc_ratio=(int(numerator or 0), int(denominator or 0)),
            shared_with_guests=text(Path(machine.sysfs(_KVM_MODE))) == "1",
            core_types={
                cpu: int(text(core / "type"))
                for core in home.parent.glob("cpu_*")
                for cpu in machine.cpu_list(text(core / "cpus"))
            },
        )

    def mask(self, term: str) -> int:
        """The bits of a term in the config; 0 if the kernel does not know it."""
        return self.format[term].mask if term in self.format else 0

    def values(self, bitmap: str) -> list[int]:
        """The values that a capability such as `psb_periods` allows."""
        return [value for value in range(16) if self.caps.get(bitmap, 0) >> value & 1]

    @property
    def address_filters(self) -> int:
        return self.caps.get("num_address_ranges", 0) if self.caps.get("ip_filtering") else 0


_KVM_MODE = "module/kvm_intel/parameters/pt_mode"
