"""What ran, from a session.

    from ptcap import decode

    session = ptcap.run(["./target"])
    for entry in decode.profile(session).functions[:5]:
        print(entry.function.name, entry.calls, entry.instructions)

`packets`, `instructions`, `blocks`, `calls` and `ptwrites` are lazy iterators. `profile`,
`coverage` and `history` sum a trace up, `call_tables` gives its calls as columns, and a `Cursor`
goes to any place in it. `function_calls` finds slow calls, and `diff_costs` and `diff_paths`
compare two sessions. Whatever could not be decoded is a `Gap`.

`tid` chooses one thread, and raises `UsageError` if the trace lacks it. `progress` is called with
the bytes done and their total. Times are the session's nanoseconds, or None. In the iterators each
thread's events are in order: per-thread streams come one after another, and per-CPU streams are
merged by time. Up to 256 MiB of decoded code is kept for later sessions of the same program.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap import lazy

_NAMES = {
    "answers.calls.by_value": "ValueCall calls_with_value",
    "answers.calls.model": "Call CallBranch CallDetail Distribution FunctionCalls",
    "answers.calls.slowest": "call_detail function_calls",
    "answers.diff.by_cost": "Change CostDiff FunctionChange diff_costs",
    "answers.diff.by_path": "Divergence PathDiff Way diff_paths",
    "answers.coverage": "Coverage Edge Span coverage",
    "answers.debug_files": "DebugStatus debug_status save_debug_files",
    "elf.inlined_calls": "InlinedCall",
    "elf.source_lines": "LineRange SourceLine",
    "decode.image_files": "ImageFile open_image",
    "decode.iterators": "Block Instruction Ptwrite addresses blocks instructions ptwrites",
    "decode.stacks.calls": "CallTable Enter Leave call_tables calls",
    "decode.stacks.cursor": "Cursor Position",
    "decode.stacks.places": "Frame Place",
    "decode.model": "Function Gap Gaps Image has_hardware_time",
    "answers.profile": "CallNode FunctionProfile Profile ThreadProfile profile",
    "answers.history": "Step ThreadHistory history",
    "decode.packet_scan": "Packet PacketCount packet_counts packets",
}

if TYPE_CHECKING:
    from ptcap.answers.calls.by_value import ValueCall as ValueCall
    from ptcap.answers.calls.by_value import calls_with_value as calls_with_value
    from ptcap.answers.calls.model import Call as Call
    from ptcap.answers.calls.model import CallBranch as CallBranch
    from ptcap.answers.calls.model import CallDetail as CallDetail
    from ptcap.answers.calls.model import Distribution as Distribution
    from ptcap.answers.calls.model import FunctionCalls as FunctionCalls
    from ptcap.answers.calls.slowest import call_detail as call_detail
    from ptcap.answers.calls.slowest import function_calls as function_calls
    from ptcap.answers.coverage import Coverage as Coverage
    from ptcap.answers.coverage import Edge as Edge
    from ptcap.answers.coverage import Span as Span
    from ptcap.answers.coverage import coverage as coverage
    from ptcap.answers.debug_files import DebugStatus as DebugStatus
    from ptcap.answers.debug_files import debug_status as debug_status
    from ptcap.answers.debug_files import save_debug_files as save_debug_files
    from ptcap.answers.diff.by_cost import Change as Change
    from ptcap.answers.diff.by_cost import CostDiff as CostDiff
    from ptcap.answers.diff.by_cost import FunctionChange as FunctionChange
    from ptcap.answers.diff.by_cost import diff_costs as diff_costs
    from ptcap.answers.diff.by_path import Divergence as Divergence
    from ptcap.answers.diff.by_path import PathDiff as PathDiff
    from ptcap.answers.diff.by_path import Way as Way
    from ptcap.answers.diff.by_path import diff_paths as diff_paths
    from ptcap.answers.history import Step as Step
    from ptcap.answers.history import ThreadHistory as ThreadHistory
    from ptcap.answers.history import history as history
    from ptcap.answers.profile import CallNode as CallNode
    from ptcap.answers.profile import FunctionProfile as FunctionProfile
    from ptcap.answers.profile import Profile as Profile
    from ptcap.answers.profile import ThreadProfile as ThreadProfile
    from ptcap.answers.profile import profile as profile
    from ptcap.decode.image_files import ImageFile as ImageFile
    from ptcap.decode.image_files import open_image as open_image
    from ptcap.decode.iterators import Block as Block
    from ptcap.decode.iterators import Instruction as Instruction
    from ptcap.decode.iterators import Ptwrite as Ptwrite
    from ptcap.decode.iterators import addresses as addresses
    from ptcap.decode.iterators import blocks as blocks
    from ptcap.decode.iterators import instructions as instructions
    from ptcap.decode.iterators import ptwrites as ptwrites
    from ptcap.decode.model import Function as Function
    from ptcap.decode.model import Gap as Gap
    from ptcap.decode.model import Gaps as Gaps
    from ptcap.decode.model import Image as Image
    from ptcap.decode.model import has_hardware_time as has_hardware_time
    from ptcap.decode.packet_scan import Packet as Packet
    from ptcap.decode.packet_scan import PacketCount as PacketCount
    from ptcap.decode.packet_scan import packet_counts as packet_counts
    from ptcap.decode.packet_scan import packets as packets
    from ptcap.decode.stacks.calls import CallTable as CallTable
    from ptcap.decode.stacks.calls import Enter as Enter
    from ptcap.decode.stacks.calls import Leave as Leave
    from ptcap.decode.stacks.calls import call_tables as call_tables
    from ptcap.decode.stacks.calls import calls as calls
    from ptcap.decode.stacks.cursor import Cursor as Cursor
    from ptcap.decode.stacks.cursor import Position as Position
    from ptcap.decode.stacks.places import Frame as Frame
    from ptcap.decode.stacks.places import Place as Place
    from ptcap.elf.inlined_calls import InlinedCall as InlinedCall
    from ptcap.elf.source_lines import LineRange as LineRange
    from ptcap.elf.source_lines import SourceLine as SourceLine
else:
    lazy.export(__name__, _NAMES)
