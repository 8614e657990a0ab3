"""Reading perf.data, and the session directory.

`extract` turns any perf.data into a `Session`, and `load` opens one. Below them, `PerfData`
iterates the records of any recording, with or without Intel PT.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap import lazy

_NAMES = {
    "reader.perfdata.attrs": "Attr Sample SampleId",
    "reader.perfdata.auxtraces": "extract_pt_auxtraces extract_pt_auxtraces_and_mmap_data",
    "reader.build.from_perf_data": "extract",
    "reader.perfdata.features": "Features",
    "reader.perfdata.framing": "RecordType",
    "reader.model": "Clock Cpu Mapping PtConfig Segment Target",
    "reader.perfdata.file": "PerfData",
    "reader.problems": "Problem",
    "reader.perfdata.records": "Aux Auxtrace AuxtraceInfo BuildId Comm Exit Fork IdEntry "
    "IdIndex ItraceStart Lost LostSamples Mmap Mmap2 Record Switch TimeConv Unparsed",
    "reader.session.directory": "Session Stream load",
    "reader.session.address_spaces": "MappingChange",
    "reader.session.crashes": "Crash",
    "reader.session.processes": "Process",
    "reader.session.tasks": "ContextSwitch TaskEvent Thread",
}

if TYPE_CHECKING:
    from ptcap.reader.build.from_perf_data import extract as extract
    from ptcap.reader.model import Clock as Clock
    from ptcap.reader.model import Cpu as Cpu
    from ptcap.reader.model import Mapping as Mapping
    from ptcap.reader.model import PtConfig as PtConfig
    from ptcap.reader.model import Segment as Segment
    from ptcap.reader.model import Target as Target
    from ptcap.reader.perfdata.attrs import Attr as Attr
    from ptcap.reader.perfdata.attrs import Sample as Sample
    from ptcap.reader.perfdata.attrs import SampleId as SampleId
    from ptcap.reader.perfdata.auxtraces import extract_pt_auxtraces as extract_pt_auxtraces
    from ptcap.reader.perfdata.auxtraces import (
        extract_pt_auxtraces_and_mmap_data as extract_pt_auxtraces_and_mmap_data,
    )
    from ptcap.reader.perfdata.features import Features as Features
    from ptcap.reader.perfdata.file import PerfData as PerfData
    from ptcap.reader.perfdata.framing import RecordType as RecordType
    from ptcap.reader.perfdata.records import Aux as Aux
    from ptcap.reader.perfdata.records import Auxtrace as Auxtrace
    from ptcap.reader.perfdata.records import AuxtraceInfo as AuxtraceInfo
    from ptcap.reader.perfdata.records import BuildId as BuildId
    from ptcap.reader.perfdata.records import Comm as Comm
    from ptcap.reader.perfdata.records import Exit as Exit
    from ptcap.reader.perfdata.records import Fork as Fork
    from ptcap.reader.perfdata.records import IdEntry as IdEntry
    from ptcap.reader.perfdata.records import IdIndex as IdIndex
    from ptcap.reader.perfdata.records import ItraceStart as ItraceStart
    from ptcap.reader.perfdata.records import Lost as Lost
    from ptcap.reader.perfdata.records import LostSamples as LostSamples
    from ptcap.reader.perfdata.records import Mmap as Mmap
    from ptcap.reader.perfdata.records import Mmap2 as Mmap2
    from ptcap.reader.perfdata.records import Record as Record
    from ptcap.reader.perfdata.records import Switch as Switch
    from ptcap.reader.perfdata.records import TimeConv as TimeConv
    from ptcap.reader.perfdata.records import Unparsed as Unparsed
    from ptcap.reader.problems import Problem as Problem
    from ptcap.reader.session.address_spaces import MappingChange as MappingChange
    from ptcap.reader.session.crashes import Crash as Crash
    from ptcap.reader.session.directory import Session as Session
    from ptcap.reader.session.directory import Stream as Stream
    from ptcap.reader.session.directory import load as load
    from ptcap.reader.session.processes import Process as Process
    from ptcap.reader.session.tasks import ContextSwitch as ContextSwitch
    from ptcap.reader.session.tasks import TaskEvent as TaskEvent
    from ptcap.reader.session.tasks import Thread as Thread
else:
    lazy.export(__name__, _NAMES)
