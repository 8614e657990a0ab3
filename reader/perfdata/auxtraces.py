"""The trace and the mappings of a perf.data, as the file has them."""

from __future__ import annotations

import warnings

from ptcap.errors import FormatError
from ptcap.reader.perfdata.file import Input, PerfData
from ptcap.reader.perfdata.framing import DAMAGED, RecordType
from ptcap.reader.perfdata.records import AUXTRACE_INTEL_PT, Auxtrace, AuxtraceInfo, Mmap2


def extract_pt_auxtraces(source: Input) -> list[Auxtrace]:
    """The AUXTRACE records that are Intel PT, in file order, from a path or a buffer.

    A file that is unfinished or cut gives its whole records, with a warning. So does one that
    keeps its trace in samples. Each `data` is a view of the file or the buffer.
    """
    return _collect(source)[0]


def extract_pt_auxtraces_and_mmap_data(source: Input) -> tuple[list[Auxtrace], list[Mmap2]]:
    """Like `extract_pt_auxtraces`, with the MMAP2 records too."""
    return _collect(source, RecordType.MMAP2)


def _collect(source: Input, *types: int) -> tuple[list[Auxtrace], list[Mmap2]]:
    auxtraces, mmap2s, info = [], [], None
    with PerfData(source) as data:
        for record in data.records(RecordType.AUXTRACE_INFO, RecordType.AUXTRACE, *types):
            if isinstance(record, Mmap2):
                mmap2s.append(record)
            elif isinstance(record, AuxtraceInfo):
                info = record
            elif isinstance(record, Auxtrace):
                auxtraces.append(record)
    if auxtraces and not info:
        raise FormatError(
            f"{data.name} has AUX data, but no AUXTRACE_INFO record to say of what kind",
            remedy=DAMAGED,
        )
    if data.cut:
        warnings.warn(f"{data.name} is unfinished: {data.cut}", stacklevel=3)
    if not info or info.type != AUXTRACE_INTEL_PT:
        return [], mmap2s
    if any(attr.aux_sample_size for attr in data.attrs):
        warnings.warn(
            f"{data.name} keeps its trace in samples, not in AUXTRACE records; "
            "ptcap.extract reads those",
            stacklevel=3,
        )
    return auxtraces, mmap2s
