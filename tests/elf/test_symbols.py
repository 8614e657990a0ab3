"""Names and lines, against binutils."""

import os
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ptcap
from ptcap import decode
from ptcap.decode.image_files import ImageFile
from ptcap.elf import Elf, SymbolTable, demangle
from ptcap.elf.source_lines import LineTable
from ptcap.elf.units import Units
from tests.decode.programs import counted, marked_line, program, record
from tests.decode.views import calls_by_name
from tests.support import build, output_of


def table_of(path):
    return SymbolTable.of_elf(Elf.open(path), str(path))


@pytest.mark.parametrize("flags", [(), ("-no-pie",), ("-static",)])
def test_functions_are_those_that_nm_lists(flags):
    path = program("counted.c", "-O2", *flags)
    elf, table = Elf.open(path), table_of(path)
    listed = re.findall(r"^(\w+) (\w+) [tTW] (\S+)$", output_of("nm", "-S", path), re.MULTILINE)
    assert len(listed) > 6
    for address, size, name in listed[:200]:
        address = int(address, 16)
        assert (address, int(size, 16)) in [symbol[1:3] for symbol in table.find(name)]
        assert table.at(address).address == elf.address_of(elf.offset_of(address)) == address
    assert elf.build_id in output_of("readelf", "-n", path)


@pytest.mark.parametrize("flags", [(), ("-fcf-protection", "-Wl,-z,ibtplt"), ("-Wl,-z,now",)])
def test_plt_stubs_are_those_that_objdump_names(flags):
    path = program("counted.c", "-O2", *flags)
    stubs = re.findall(r"^(\w+) <(\w+@plt)>:", output_of("objdump", "-d", path), re.MULTILINE)
    table = table_of(path)
    assert len(stubs) >= 5
    assert [table.at(int(address, 16)).name for address, _ in stubs] == [name for _, name in stubs]


def test_a_32_bit_file(tmp_path):
    source = ".globl f; .type f, @function; nop; f: call g@PLT; ret; .size f, . - f\n"
    output_of("as", "--32", "-o", tmp_path / "f.o", input=source)
    output_of("ld", "-melf_i386", "-shared", "-s", "-o", tmp_path / "f.so", tmp_path / "f.o")
    table = table_of(tmp_path / "f.so")
    assert [symbol.size for symbol in table.find("f")] == [6]
    assert "g@plt" in [symbol.name for symbol in table.symbols]


def test_a_stripped_program_keeps_its_functions_apart(tmp_path):
    whole = program("counted.c", "-O2")
    output_of("strip", "-o", tmp_path / "bare", whole)
    calls = calls_by_name(decode.profile(record(tmp_path / "bare")))
    (leaf,) = table_of(whole).find("leaf")
    assert calls[f"bare+{leaf.address:#x}"] == calls_by_name(decode.profile(counted()))["leaf"]


@pytest.mark.parametrize("place", ["beside", "build-id", "embedded", "another build"])
@pytest.mark.parametrize("flags", [(), ("-Wl,--build-id=none",)])
def test_separate_debug_files(tmp_path, monkeypatch, place, flags):
    whole, bare, debug = program("parser.c", *flags), tmp_path / "bare", tmp_path / "bare.debug"
    output_of("objcopy", "--only-keep-debug", "--compress-debug-sections", whole, debug)
    output_of("objcopy", "--strip-all", f"--add-gnu-debuglink={debug}", whole, bare)
    if place == "build-id":
        build_id = Elf.open(whole).build_id
        home = (
            tmp_path
            / "store"
            / (f".build-id/{build_id[:2]}/{build_id[2:]}.debug" if build_id else debug.name)
        )
        os.renames(debug, home)
        monkeypatch.setenv("PTCAP_DEBUG_PATH", f"/nonexistent:{tmp_path}/store")
    elif place == "embedded":
        output_of("xz", debug)
        output_of("objcopy", f"--add-section=.gnu_debugdata={debug}.xz", bare)
    elif place == "another build":
        shutil.copy(program("parser.c", "-O2", *flags), debug)
    file, (main,) = ImageFile(decode.Image(str(bare)), bare), table_of(whole).find("main")
    found = place != "another build"
    assert file.symbols.find("main") == [main] * found
    assert (file.line_at(main.address) is not None) == found


@pytest.mark.parametrize(
    ("mangled", "plain"),
    [
        ("_ZN2ns1fERKSs", "ns::f(std::string const&)"),
        ("_Znwm@plt", "operator new(unsigned long)@plt"),
        ("_RNvNtCs1234_7mycrate3foo3bar", "mycrate::foo::bar"),
        (
            "_ZN52_$LT$alloc..string..String$u20$as$u20$core..Drop$GT$4drop17h0123456789abcdefE",
            "<alloc::string::String as core::Drop>::drop",
        ),
        (
            "_ZN4core3ptr42drop_in_place$LT$alloc..string..String$GT$17h0123456789abcdefE",
            "core::ptr::drop_in_place<alloc::string::String>",
        ),
        (
            "_Z1fIiENSt9enable_ifIXsrSt6is_podIT_E5valueEvE4typeEv",
            "std::enable_if<std::is_pod<int>::value, void>::type f<int>()",
        ),
        ("_D4shop7addItemFiZv.part.0", "shop.addItem(int) (.part.0)"),
        (
            "_D2io__T5writeTAyaZQlFNfQjZv@plt",
            "io.write!(immutable(char)[]).write(immutable(char)[])@plt",
        ),
        ("_Dmain", "D main"),
        ("$s10Foundation4DataV5countSivg", "Foundation.Data.count.getter : Swift.Int"),
        ("_i_Shop__add_to_", "-[Shop add:to:]"),
        ("__shop_MOD_add_item", "shop::add_item"),
        ("_QMshopFtotalPadd_item", "shop::total::add_item"),
        ("shop__add_item", "shop__add_item"),
        ("_DYNAMIC", "_DYNAMIC"),
        ("_Zebra", "_Zebra"),
        ("_Z1f\udcff", "_Z1f\udcff"),
        ("_Z1f" + "P" * 100_000 + "i", "_Z1f" + "P" * 100_000 + "i"),
    ],
    ids=range(18),
)
def test_demangling(mangled, plain):
    assert demangle(mangled) == plain


@pytest.mark.parametrize(
    ("mark", "mangled", "plain"),
    [
        ("__gnat_initialize", "shop__orders__add_item__2", "shop.orders.add_item"),
        ("__go_init_main", "example_0com_1shop.Cart.add__item", "example.com/shop.Cart.add_item"),
    ],
)
def test_names_that_c_could_have_are_read_only_in_their_language(tmp_path, mark, mangled, plain):
    for names, found in (([mangled, mark], 1), ([mangled], 0)):
        source = "".join(f".type {name}, @function; {name}: ret\n" for name in names)
        output_of("as", "-o", tmp_path / "f.o", input=source)
        output_of("ld", "-shared", "-o", tmp_path / "f.so", tmp_path / "f.o")
        assert len(table_of(tmp_path / "f.so").find(plain)) == found


@pytest.mark.parametrize(
    ("mode", "linker"),
    [
        ("exe", "internal"),
        pytest.param("pie", "internal", marks=pytest.mark.soak),
        pytest.param("pie", "external", marks=pytest.mark.soak),
    ],
)
def test_stripped_go_has_the_functions_that_its_symbols_had(tmp_path, mode, linker):
    (tmp_path / "main.go").write_text("package main\nfunc main() { println(1) }\n")
    flags = [f"-buildmode={mode}", f"-ldflags=-linkmode={linker}"]
    output_of("go", "build", *flags, "-o", "whole", "main.go", cwd=tmp_path)
    output_of("strip", "-o", "bare", "whole", cwd=tmp_path)
    bare = table_of(tmp_path / "bare")
    named = [
        s
        for s in table_of(tmp_path / "whole").symbols
        if re.fullmatch(r"(main|runtime)\.\w+", s.name)
    ]
    named = [symbol for symbol in named if symbol.name not in ("runtime.text", "runtime.etext")]
    assert len(named) > 500
    assert [bare.at(s.address + s.size - 1)[:2] for s in named] == [s[:2] for s in named]


@pytest.mark.soak
def test_a_rust_program_has_plain_names():
    names = calls_by_name(decode.profile(record(build("behaviour/panics.rs"))))
    assert names["panics::main"] == 1
    assert not [name for name in names if name.startswith(("_ZN", "_RN")) or "$LT$" in name]


def test_a_cpp_function_is_found_by_any_spelling():
    table = table_of(program("unwinding.cpp", "-O2", "-static"))
    (area,) = table.find("_ZN6shapes4areaIiEET_S1_")
    assert table.find("int shapes::area<int>(int)") == table.find("int shapes::area<int>") == [area]


def test_kernel_and_perf_map_listings():
    kernel = SymbolTable.of_kallsyms(
        "ffff0010 T first\nffff0020 d data\nffff0030 t second\t[mod]\n0000 T hidden\n"
    )
    assert [kernel.at(0xFFFF0000 + at).name for at in (0x10, 0x2F, 0x99)] == [
        "first",
        "first",
        "second",
    ]
    assert kernel.at(5) is None
    generated = SymbolTable.of_perf_map("10 8 old\nnonsense\n0x10 0x4 new name\n20 0 empty\n30")
    assert [symbol[:3] for symbol in generated.symbols] == [("new name", 0x10, 4)]


@pytest.mark.parametrize("flags", [("-O2",), ("-gdwarf-4", "-no-pie"), ("-O2", "without an index")])
def test_lines_are_those_of_addr2line(tmp_path, flags):
    path = program("counted.c", *(flag for flag in flags if flag.startswith("-")))
    if "without an index" in flags:
        output_of("objcopy", "--remove-section=.debug_aranges", path, path := tmp_path / "copy")
    file = ImageFile(decode.Image(str(path)), path)
    addresses = [at for row in file.lines() for at in range(row.address, row.end)]
    theirs = output_of("addr2line", "-e", path, input="\n".join(map(hex, addresses))).splitlines()
    assert len(addresses) > 300
    assert [str(file.line_at(at)) for at in addresses] == [line.split(" (")[0] for line in theirs]
    assert file.line_at(1) is None


def test_coverage_leads_to_source_lines():
    deepest = marked_line("parser.c", "deepest")
    for text in (b"PT", b"PT!"):
        session = record(program("parser.c"), input=text)
        spans = [span for span in decode.coverage(session).blocks if span.image.name == "parser"]
        file = decode.open_image(session, spans[0].image)
        offsets = {at for span in spans for at in range(span.offset, span.offset + span.size)}
        lines = {line.line for at in offsets if (line := file.line_at(file.address_of(at)))}
        assert (deepest in lines) == (text == b"PT!")
    assert decode.open_image(session, decode.Image("//anon")) is None


@settings(max_examples=60)
@given(
    st.lists(st.tuples(st.integers(6, 1 << 20), st.integers(0, 255)), max_size=200),
    st.integers(64, 40_000),
)
def test_a_damaged_file_gives_what_is_left(damage, size):
    data = bytearray(program("parser.c", "-Wl,-z,noseparate-code,-z,norelro").read_bytes()[:size])
    for position, value in damage:
        data[6 + position % (len(data) - 6)] = value
    elf = Elf(bytes(data))
    table = SymbolTable.of_elf(elf)
    assert all(table.at(symbol.address) == symbol for symbol in table.symbols)
    assert all(row.line for row in LineTable(Units(elf)).ranges())


def test_what_is_not_elf_is_refused(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    for path in (__file__, tmp_path / "fifo"):
        with pytest.raises(ptcap.FormatError, match="is not a little-endian ELF file"):
            Elf.open(path)
