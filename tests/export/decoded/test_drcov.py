import struct

import pytest
from elftools.elf.elffile import ELFFile
from iced_x86 import Decoder

import ptcap
from ptcap import decode
from ptcap.export import export
from tests.export.decoded import sessions
from tests.export.decoded.sessions import CENSUS, every_run, record
from tests.export.raw.sessions import recorded
from tests.judges import libipt


def read(exported):
    """The rows of the module table, and the blocks as (module, offset, size)."""
    with exported.path.open("rb") as file:
        assert file.readline() == b"DRCOV VERSION: 2\n"
        header = [file.readline() for _ in range(3)]
        rows = [file.readline().decode() for _ in range(int(header[1].split()[-1]))]
        count = int(file.readline().split()[2])
        blocks = list(struct.iter_unpack("<IHH", file.read()))
    assert len(blocks) == len(set(blocks)) == count
    modules = [row.removesuffix("\n").split(", ") for row in rows]
    assert [int(module[0]) for module in modules] == list(range(len(modules)))
    return modules, [(modules[number], offset, size) for offset, size, number in blocks]


def covered(session, exported):
    """The address of each instruction in the blocks, as a disassembler would find them."""
    addresses = set()
    for module, offset, size in read(exported)[1]:
        address = int(module[1], 16) + offset
        mapping = session.mapping_at(session.mappings[0].pid, address)
        assert (mapping.filename, address < int(module[2], 16)) == (module[4], True)
        with mapping.image.open("rb") as image:
            image.seek(mapping.image_offset + address - mapping.addr)
            addresses |= {one.ip for one in Decoder(64, image.read(size), ip=address)}
    return addresses


@every_run
def test_the_blocks_hold_the_instructions_that_ran(run, tmp_path):
    session, _ = run()
    is_per_cpu = session.streams[0].cpu is not None
    flows = decode.addresses(session) if is_per_cpu or session.returncode else None
    ran = set().union(*(flows or libipt.instructions(session)).values())
    assert covered(session, export("drcov", session, tmp_path / "out")) == ran


def test_a_snapshot(tmp_path):
    session = sessions.snapshot()
    exported = export("drcov", session, tmp_path / "out")
    assert covered(session, exported) == set().union(*decode.addresses(session).values())
    assert "record without --last" in exported.notes[0]


@pytest.mark.parametrize(("flags", "image_base"), [("-O2", 0), ("-O2 -static", 0x400000)])
def test_offsets_count_from_the_base_of_the_image(flags, image_base, tmp_path):
    modules, blocks = read(export("drcov", record(CENSUS, flags, "family")[0], tmp_path / "out"))
    (program,) = (module for module in modules if module[4].endswith("/census"))
    starts = {image_base + offset for module, offset, _ in blocks if module is program}
    with sessions.build(CENSUS, *flags.split()).open("rb") as file:
        elf = ELFFile(file)
        symbols = {s.name: s["st_value"] for s in elf.get_section_by_name(".symtab").iter_symbols()}
        assert int(program[3], 16) - int(program[1], 16) == elf["e_entry"] - image_base
    assert (symbols["handle"] in starts, symbols["never"] in starts) == (True, False)


def test_a_path_cannot_break_its_row(tmp_path):
    session = record(CENSUS, "-O2", name="a, b\\c\x1b\udcff").session
    modules, _ = read(export("drcov", session, tmp_path / "out"))
    assert {len(module) for module in modules} == {5}
    assert any(module[4].endswith("/a%2C b%5Cc%5Cx1b%5Cxff") for module in modules)


def test_generated_code_is_left_out_and_named(tmp_path):
    exported = export("drcov", recorded()[0], tmp_path / "out")
    assert "[vdso]" in [module[4] for module in read(exported)[0]]
    assert exported.notes == ["code that is in no ELF file is left out: //anon"]
    with pytest.raises(ptcap.SessionError, match="none of the code"):
        export("drcov", sessions.scripted(tmp_path / "s"), tmp_path / "other")


def test_sessions_merge_by_file(tmp_path):
    def blocks(*runs):
        exported = export("drcov", runs, tmp_path / "out", force=True)
        return {(module[4].rpartition("/")[2], *block) for module, *block in read(exported)[1]}

    first, second = (record(CENSUS, "-O2", scene).session for scene in ("family", "crash"))
    assert blocks(first) < blocks(first, second) == blocks(first) | blocks(second)
    assert len(read(export("drcov", [first, second], tmp_path / "both"))[0]) == len(
        {name for name, *_ in blocks(first, second)}
    )
