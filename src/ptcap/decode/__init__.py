"""What ran, from a session.

    from ptcap import decode

    session = ptcap.run(["./target"])
    for entry in decode.profile(session).functions[:5]:
        print(entry.function.name, entry.calls, entry.instructions)

`packets`, `instructions`, `blocks`, `calls` and `ptwrites` are lazy iterators. `profile`,
`coverage` and `history` sum a trace up. Whatever could not be decoded is a `Gap`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from ptcap import lazy

_NAMES = {
    "covering": "Coverage Edge Span coverage",
    "dwarf": "LineRange SourceLine",
    "files": "ImageFile open_image",
    "iterators": "Block Enter Instruction Leave Ptwrite "
    "addresses blocks calls instructions ptwrites",
    "model": "Function Gap Gaps Image has_hardware_time",
    "profiling": "CallNode FunctionProfile Profile ThreadProfile profile",
    "recent": "Frame Place Step ThreadHistory history",
    "scanning": "Packet PacketCount packet_counts packets",
}

if TYPE_CHECKING:
    from ptcap.decode.covering import Coverage as Coverage
    from ptcap.decode.covering import Edge as Edge
    from ptcap.decode.covering import Span as Span
    from ptcap.decode.covering import coverage as coverage
    from ptcap.decode.dwarf import LineRange as LineRange
    from ptcap.decode.dwarf import SourceLine as SourceLine
    from ptcap.decode.files import ImageFile as ImageFile
    from ptcap.decode.files import open_image as open_image
    from ptcap.decode.iterators import Block as Block
    from ptcap.decode.iterators import Enter as Enter
    from ptcap.decode.iterators import Instruction as Instruction
    from ptcap.decode.iterators import Leave as Leave
    from ptcap.decode.iterators import Ptwrite as Ptwrite
    from ptcap.decode.iterators import addresses as addresses
    from ptcap.decode.iterators import blocks as blocks
    from ptcap.decode.iterators import calls as calls
    from ptcap.decode.iterators import instructions as instructions
    from ptcap.decode.iterators import ptwrites as ptwrites
    from ptcap.decode.model import Function as Function
    from ptcap.decode.model import Gap as Gap
    from ptcap.decode.model import Gaps as Gaps
    from ptcap.decode.model import Image as Image
    from ptcap.decode.model import has_hardware_time as has_hardware_time
    from ptcap.decode.profiling import CallNode as CallNode
    from ptcap.decode.profiling import FunctionProfile as FunctionProfile
    from ptcap.decode.profiling import Profile as Profile
    from ptcap.decode.profiling import ThreadProfile as ThreadProfile
    from ptcap.decode.profiling import profile as profile
    from ptcap.decode.recent import Frame as Frame
    from ptcap.decode.recent import Place as Place
    from ptcap.decode.recent import Step as Step
    from ptcap.decode.recent import ThreadHistory as ThreadHistory
    from ptcap.decode.recent import history as history
    from ptcap.decode.scanning import Packet as Packet
    from ptcap.decode.scanning import PacketCount as PacketCount
    from ptcap.decode.scanning import packet_counts as packet_counts
    from ptcap.decode.scanning import packets as packets
else:
    lazy.export(__name__, _NAMES)
