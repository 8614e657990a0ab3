"""The feature sections of a perf.data header."""

import enum

from ptcap.errors import FormatError
from ptcap.reader.perfdata.framing import DAMAGED, HEADER, Frame, RecordType
from ptcap.reader.perfdata.records import BuildId, parse_build_id, text


class Feature(enum.IntEnum):
    """The HEADER_* ids that ptcap uses."""

    TRACING_DATA = 1
    BUILD_ID = 2
    HOSTNAME = 3
    OSRELEASE = 4
    VERSION = 5
    ARCH = 6
    NRCPUS = 7
    CPUDESC = 8
    CPUID = 9
    CMDLINE = 11
    EVENT_DESC = 12
    PMU_MAPPINGS = 16
    AUXTRACE = 18
    DIR_FORMAT = 24
    COMPRESSED = 27


class _Section:
    """Reads one section from its start."""

    def __init__(self, feature: Feature, data: bytes, offset: int) -> None:
        self._feature = feature
        self._data = data
        self.offset = offset
        self.at = 0

    @property
    def remain(self) -> int:
        return len(self._data) - self.at

    def take(self, size: int) -> bytes:
        if not 0 <= size <= self.remain:
            offset = self.offset + self.at
            raise FormatError(
                f"the {self._feature.name} feature needs {size:,} bytes at byte {offset:,}, "
                f"{self.remain:,} remain",
                remedy=DAMAGED,
                offset=offset,
            )
        self.at += size
        return self._data[self.at - size : self.at]

    def number(self) -> int:
        """A u32. An absent section reads as zeros, so that its lists are empty."""
        return int.from_bytes(self.take(4), "little") if self._data else 0

    def string(self) -> str:
        return text(self.take(self.number()))


class Features:
    """What perf noted about the recording. What it did not note is None or empty.

    `raw` has every section by its id, those that ptcap does not know included.
    """

    def __init__(self) -> None:
        self.raw: dict[int, bytes] = {}
        self._offsets: dict[int, int] = {}

    def _add(self, feature: int, data: bytes, offset: int) -> None:
        self.raw[feature] = data
        self._offsets[feature] = offset

    def _section(self, feature: Feature) -> _Section:
        return _Section(feature, self.raw.get(feature, b""), self._offsets.get(feature, 0))

    @property
    def hostname(self) -> str | None:
        return self._section(Feature.HOSTNAME).string() or None

    @property
    def kernel_release(self) -> str | None:
        return self._section(Feature.OSRELEASE).string() or None

    @property
    def perf_version(self) -> str | None:
        return self._section(Feature.VERSION).string() or None

    @property
    def arch(self) -> str | None:
        return self._section(Feature.ARCH).string() or None

    @property
    def cpu_name(self) -> str | None:
        return self._section(Feature.CPUDESC).string() or None

    @property
    def cpuid(self) -> str | None:
        """Such as `GenuineIntel,6,78,3`."""
        return self._section(Feature.CPUID).string() or None

    @property
    def command_line(self) -> list[str]:
        section = self._section(Feature.CMDLINE)
        return [section.string() for _ in range(section.number())]

    @property
    def event_names(self) -> list[str]:
        """In the order of the attrs."""
        section = self._section(Feature.EVENT_DESC)
        count, attr_size = section.number(), section.number()
        names = []
        for _ in range(count):
            section.take(attr_size)
            ids = section.number()
            names.append(section.string())
            section.take(8 * ids)
        return names

    @property
    def pmu_names(self) -> dict[int, str]:
        """By the `type` of an attr."""
        section = self._section(Feature.PMU_MAPPINGS)
        return {section.number(): section.string() for _ in range(section.number())}

    @property
    def build_ids(self) -> list[BuildId]:
        section = self._section(Feature.BUILD_ID)
        entries = []
        while section.remain:
            offset = section.offset + section.at
            header = section.take(HEADER.size)
            _, misc, size = HEADER.unpack(header)
            data = header + section.take(size - HEADER.size)
            entries.append(parse_build_id(Frame(RecordType.BUILD_ID, misc, data, offset)))
        return entries
