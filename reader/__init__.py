"""Reading perf.data, and the session directory.

`extract` turns any perf.data into a `Session`, and `load` opens one. Below them, `PerfData`
iterates the records of any recording, with or without Intel PT.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap import lazy

_NAMES = {
    "attrs": "Attr Sample SampleId",
    "auxtraces": "extract_pt_auxtraces extract_pt_auxtraces_and_mmap_data",
    "extraction": "extract",
    "features": "Features",
    "frames": "RecordType",
    "model": "Clock Cpu Mapping PtConfig Segment Target",
    "perfdata": "PerfData",
    "problems": "Problem",
    "records": "Aux Auxtrace AuxtraceInfo BuildId Comm Exit Fork IdEntry IdIndex ItraceStart Lost "
    "LostSamples Mmap Mmap2 Record Switch TimeConv Unparsed",
    "session": "Session Stream load",
    "spaces": "MappingChange",
    "tasks": "ContextSwitch TaskEvent Thread",
}

if TYPE_CHECKING:
    from ptcap.reader.attrs import Attr as Attr
    from ptcap.reader.attrs import Sample as Sample
    from ptcap.reader.attrs import SampleId as SampleId
    from ptcap.reader.auxtraces import extract_pt_auxtraces as extract_pt_auxtraces
    from ptcap.reader.auxtraces import (
        extract_pt_auxtraces_and_mmap_data as extract_pt_auxtraces_and_mmap_data,
    )
    from ptcap.reader.extraction import extract as extract
    from ptcap.reader.features import Features as Features
    from ptcap.reader.frames import RecordType as RecordType
    from ptcap.reader.model import Clock as Clock
    from ptcap.reader.model import Cpu as Cpu
    from ptcap.reader.model import Mapping as Mapping
    from ptcap.reader.model import PtConfig as PtConfig
    from ptcap.reader.model import Segment as Segment
    from ptcap.reader.model import Target as Target
    from ptcap.reader.perfdata import PerfData as PerfData
    from ptcap.reader.problems import Problem as Problem
    from ptcap.reader.records import Aux as Aux
    from ptcap.reader.records import Auxtrace as Auxtrace
    from ptcap.reader.records import AuxtraceInfo as AuxtraceInfo
    from ptcap.reader.records import BuildId as BuildId
    from ptcap.reader.records import Comm as Comm
    from ptcap.reader.records import Exit as Exit
    from ptcap.reader.records import Fork as Fork
    from ptcap.reader.records import IdEntry as IdEntry
    from ptcap.reader.records import IdIndex as IdIndex
    from ptcap.reader.records import ItraceStart as ItraceStart
    from ptcap.reader.records import Lost as Lost
    from ptcap.reader.records import LostSamples as LostSamples
    from ptcap.reader.records import Mmap as Mmap
    from ptcap.reader.records import Mmap2 as Mmap2
    from ptcap.reader.records import Record as Record
    from ptcap.reader.records import Switch as Switch
    from ptcap.reader.records import TimeConv as TimeConv
    from ptcap.reader.records import Unparsed as Unparsed
    from ptcap.reader.session import Session as Session
    from ptcap.reader.session import Stream as Stream
    from ptcap.reader.session import load as load
    from ptcap.reader.spaces import MappingChange as MappingChange
    from ptcap.reader.tasks import ContextSwitch as ContextSwitch
    from ptcap.reader.tasks import TaskEvent as TaskEvent
    from ptcap.reader.tasks import Thread as Thread
else:
    lazy.export(__name__, _NAMES)
