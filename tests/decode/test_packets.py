"""Packets, against libipt's packet decoder and perf."""

import json
import re
from collections import Counter

import pytest

import ptcap
from ptcap import decode
from tests.decode.listings import Scene
from tests.decode.machine import Machine
from tests.decode.programs import counted
from tests.decode.pt_model import Habits
from tests.decode.sessions import PASS_THROUGH, PTW, TSC
from tests.judges import libipt_packets, perf
from tests.support import corpus, ptcap_command

PERFS_PTWRITE = r"(\d+) +(\d+)\.(\d+): .*payload: (\w+).* (\w+) \[unknown\]"
LOW_BITS = {1: 16, 2: 32, 3: 48, 4: 48, 6: 64}
NAMES = {"TraceStop": "stop", "MODE.Exec": "mode", "MODE.TSX": "mode", "bad": "error"}


def as_libipt_has_it(packet):
    kind, fields = packet.kind, packet.fields
    name, values = NAMES.get(kind, kind.lower().replace(".", "_")), list(fields.values())
    if kind == "TNT":
        name, values = "tnt_8" if packet.size == 1 else "tnt_64", values[::-1]
    elif name.startswith("tip") or name == "fup":
        values = [values[1], values[0] % (1 << LOW_BITS[values[1]])] if values else [0, 0]
    elif name == "mode":
        values = [0x20 * (kind == "MODE.TSX"), packet.payload & 3]
    elif kind == "PTW":
        values.insert(1, packet.size == 10)
    return packet.offset, packet.size * (kind != "bad"), name, *values


def assert_as_libipt(session):
    counts = Counter()
    for stream in session.streams:
        ours = [packet for packet in decode.packets(session, [stream]) if packet.kind != "skipped"]
        counts.update(packet.kind for packet in ours)
        theirs = [
            (segment.offset + offset, *rest)
            for segment in stream.segments
            for offset, *rest in libipt_packets.decode(stream.data[segment.offset : segment.end])
            if segment.offset + offset >= segment.new_offset
        ]
        assert len(ours) == len(theirs)
        for packet, expected in zip(ours, theirs, strict=True):
            assert as_libipt_has_it(packet) == expected
    totals = decode.packet_counts(session)
    assert {kind: count.packets for kind, count in totals.items() if kind != "skipped"} == counts
    return counts


def test_every_packet_that_libipt_encodes(tmp_path, cut_every):
    cut_every(300)
    events = ("interrupts", "transactions", "power", "overflows", "modes")
    machine = Machine(1, Habits(True, True, True, True, True, True, True), events).run(8000)
    machine.tracer.put("vmcs", 0x1234000)
    machine.tracer.put("pip", 0x5000, 1)
    machine.tracer.put("stop")
    assert len(assert_as_libipt(machine.session(tmp_path / "s"))) == len(libipt_packets.LAYOUTS)


@pytest.mark.parametrize(
    "name", ["pt-file-4.14.data", "pt-pipe-4.14.data", "pt-aux-samples-5.5.data"]
)
def test_real_hardware_recordings(name):
    with ptcap.extract(corpus() / name) as session:
        assert assert_as_libipt(session).total() > 50_000


def test_ptwrites_in_real_samples_are_perfs():
    source = corpus() / "pt-aux-samples-5.5.data"
    lines = "".join(perf.script(source, "--itrace=w", "--ns", "--fields=tid,time,ip,synth"))
    theirs = [
        (int(tid), int(seconds + fraction), int(value, 16), int(address, 16))
        for tid, seconds, fraction, value, address in re.findall(PERFS_PTWRITE, lines)
    ]
    with ptcap.extract(source) as session:
        ours = [event for event in decode.ptwrites(session) if isinstance(event, decode.Ptwrite)]
    assert len(ours) == 85_859
    assert [(write.tid, write.time, write.value, write.address) for write in ours] == theirs


NEWER = {
    "026381": ("BBP", {"type": 1, "sz": 1}),
    "0c78563412": ("BIP", {"payload": 0x12345678, "id": 1}),
    "026304": ("BBP", {"type": 4, "sz": 0}),
    "140100000000000080": ("BIP", {"payload": 1 << 63 | 1, "id": 2}),
    "02b3": ("BEP", {"fup": 1}),
    "3d0110": ("FUP", {"ip": 0x1001, "ipbytes": 1}),
    "025300aabbccdd00000000": ("EVD", {"payload": 0xDDCCBBAA, "type": 0}),
    "0213820e": ("CFE", {"type": 2, "vector": 14, "fup": 1}),
    "3d0210": ("FUP", {"ip": 0x1002, "ipbytes": 1}),
    "d9c0a10300": ("TRIG", {"trbv": 0xA1, "icnt": 3, "icntv": 1, "mult": 0, "fup": 1}),
    "3d0310": ("FUP", {"ip": 0x1003, "ipbytes": 1}),
    "d92001": ("TRIG", {"trbv": 1, "icnt": 0, "icntv": 0, "mult": 1, "fup": 0}),
    "9905": ("MODE.Exec", {"cs.l": 1, "cs.d": 0, "if": 1}),
    "3d0410": ("FUP", {"ip": 0x1004, "ipbytes": 1}),
    "0c": ("TNT", {"bits": 2, "count": 2}),
}


def test_packets_newer_than_libipt_do_not_disturb_the_flow(tmp_path):
    scene = Scene("a: nop; b: nop; c: nop; d: nop; e: jz a")
    session = scene.session(tmp_path / "s", f"psb:a raw:{''.join(NEWER)}")
    assert [(p.kind, p.fields) for p in decode.packets(session)][4:] == list(NEWER.values())
    assert scene.story(session) == "a b c d e a b c d e"


def test_ptwrites_need_no_branches_and_no_code(tmp_path):
    packets = "psb tsc:5 ptw:7:0:0 ptw:0xffffffffffffffff:1:1 fup:0x9000 ovf ptw:8:0:0"
    session = Scene("nop").session(tmp_path / "s", packets, config=PASS_THROUGH | TSC | PTW)
    first, second, gap, third = decode.ptwrites(session)
    assert (first[1:], second[1:]) == ((7, 4, None, 5), (2**64 - 1, 8, 0x9000, 5))
    assert (gap.kind, third.value) == ("overflow", 8)
    assert "branches were not traced" in ptcap_command("report", session.path).stdout


def test_the_listing(tmp_path):
    packets = "raw:aabb psb:a pad tnt:TnT tip:0x7f0000001234 raw:02ff00 psb raw:19"
    path = Scene("a: nop").session(tmp_path / "s", packets).path
    assert ptcap_command("packets", path).stdout.splitlines() == [
        "trace/tid100.pt",
        "00000000  skipped    bytes=2",
        "00000002  PSB",
        "00000012  MODE.Exec  cs.l=1 cs.d=0 if=0",
        "00000014  FUP        ip=0x1000 ipbytes=6",
        "0000001d  PSBEND",
        "00000020  TNT        TnT",
        "00000021  TIP        ip=0x7f0000001234 ipbytes=6",
        "0000002a  bad        bytes=3",
        "0000002d  PSB",
        "0000003d  MODE.Exec  cs.l=1 cs.d=0 if=0",
        "0000003f  PSBEND",
        "00000041  skipped    bytes=1",
    ]
    listed = json.loads(ptcap_command("packets", path, "--json", "--pad", "-n", 6).stdout)
    assert listed[-1] == {"stream": "trace/tid100.pt", "offset": 31, "size": 1, "kind": "PAD"}
    assert json.loads(ptcap_command("packets", path, "--json", "-n", 0).stdout) == []
    assert "no such stream" in ptcap_command("packets", path, "--cpu", 1, status=1).stderr


def test_the_counts_add_up_to_the_stream():
    stream = counted().streams[1]
    options = "packets", counted().path, "--tid", stream.tid
    counts = json.loads(ptcap_command(*options, "--count", "--json").stdout)
    assert sum(count["bytes"] for count in counts.values()) == stream.size
    assert ptcap_command(*options, "--count").stdout.split()[-2:] == [f"{stream.size:,}", "100.0%"]
    assert "overhead of tracing" in ptcap_command(*options).stderr
