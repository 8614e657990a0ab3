"""Lines and inlined calls, against llvm-symbolizer, however the DWARF is stored."""

import json
import os
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ptcap import decode
from ptcap.elf import Elf, demangle
from ptcap.elf.inlined_calls import InlinedCalls
from ptcap.elf.source_lines import LineTable
from ptcap.elf.units import Units
from tests.support import PROGRAMS, build, output_of

SOURCE = PROGRAMS / "names" / "inlined.cpp"


def image_file(path):
    return decode.ImageFile(decode.Image(str(path)), path)


def addresses_of(path, pattern=r"main|.*shop.*"):
    symbols = image_file(path).symbols.symbols
    chosen = [symbol for symbol in symbols if re.fullmatch(pattern, symbol.name.split(".")[0])]
    return [at for symbol in chosen for at in range(symbol.address, symbol.address + symbol.size)]


def frames_of(path, addresses):
    """For each address, the names of the inlined calls and the places of all frames."""
    file, frames = image_file(path), []
    for address in addresses:
        calls, end = file.inlined_at(address)
        assert end > address and file.inlined_at(end - 1)[0] == calls
        places = [*(call.call_site for call in calls), file.line_at(address)]
        frames.append(([call.name for call in calls], [place and str(place) for place in places]))
    return frames


def assert_agrees_with_llvm(path, addresses):
    asked = "\n".join(map(hex, addresses))
    answers = output_of(
        "llvm-symbolizer", "--output-style=JSON", "--no-demangle", "-e", path, input=asked
    )
    ours = frames_of(path, addresses)
    for (names, places), answer in zip(ours, answers.splitlines(), strict=True):
        theirs = json.loads(answer)["Symbol"][::-1]
        assert places == [
            f"{os.path.normpath(frame['FileName'])}:{frame['Line']}" if frame["Line"] else None
            for frame in theirs
        ]
        for name, frame in zip(names, theirs[1:], strict=True):
            plain = demangle(frame["FunctionName"])
            assert name == plain or name.endswith(f"::{plain}")  # LLVM leaves some unqualified
    assert max(len(names) for names, _ in ours) >= 3
    return {name for names, _ in ours for name in names}


@pytest.mark.parametrize("flags", [(), ("-gdwarf-4", "-no-pie"), ("-gdwarf-2",), ("-flto",)])
def test_c(flags):
    path = build("names/inlined.c", "-O2", *flags)
    assert assert_agrees_with_llvm(path, addresses_of(path)) == {"total", "checked", "square"}


def test_c_by_clang(tmp_path):
    output_of("clang-14", "-O2", "-g", "-o", tmp_path / "app", PROGRAMS / "names" / "inlined.c")
    assert_agrees_with_llvm(tmp_path / "app", addresses_of(tmp_path / "app"))


def test_cpp_names_are_qualified():
    path = build(SOURCE, "-O2")
    assert assert_agrees_with_llvm(path, addresses_of(path)) >= {
        "shop::Basket::add(int)",
        "shop::(anonymous namespace)::Till::ring",
        "main::'lambda'::operator()",
    }


def test_rust():
    path = build("names/inlined.rs")
    assert "inlined::weigh" in assert_agrees_with_llvm(path, addresses_of(path, ".*7inlined.*"))


def test_each_copy_has_an_entry_of_its_own():
    path = build("names/inlined.c", "-O2")
    file = image_file(path)
    calls = {call for at in addresses_of(path) for call in file.inlined_at(at)[0]}
    assert sorted(call.name for call in calls) == ["checked"] * 2 + ["square"] * 4 + ["total"]
    assert len({call.copy for call in calls}) == len(calls)
    assert all(call in file.inlined_at(call.entry)[0] for call in calls)


def test_a_dropped_function_lends_its_lines_to_no_other():
    path = build("names/inlined.c", "-O2", "-ffunction-sections", "-Wl,--gc-sections")
    whole = build("names/inlined.c", "-O2", "-ffunction-sections")
    assert frames_of(path, addresses_of(path)) == frames_of(whole, addresses_of(whole))
    assert image_file(path).line_at(Elf.open(path).entry) is None


@pytest.mark.parametrize("how", ["zstd", "zlib", "zlib-gnu"])
def test_compressed_sections(tmp_path, how):
    path = build(SOURCE, "-O2")
    output_of("objcopy", f"--compress-debug-sections={how}", path, tmp_path / "app")
    assert frames_of(tmp_path / "app", addresses_of(path)) == frames_of(path, addresses_of(path))


@pytest.mark.parametrize(
    ("flags", "options"), [((), ()), ((), ("--dwarf-5",)), (("-gdwarf-4",), ("--relative",))]
)
def test_what_dwz_moved_to_a_supplement(tmp_path, monkeypatch, flags, options):
    path = build(SOURCE, "-O2", *flags)
    addresses, copies = addresses_of(path), [shutil.copy(path, tmp_path / n) for n in "ab"]
    output_of("dwz", *options, "-m", tmp_path / "shared", *copies)
    expected = frames_of(path, addresses)
    assert frames_of(copies[0], addresses) == expected

    os.renames(tmp_path / "shared", tmp_path / "store" / "any name")
    os.mkfifo(tmp_path / "shared")
    assert "shop::Basket::add(int)" not in str(frames_of(copies[0], addresses))
    monkeypatch.setenv("PTCAP_DEBUG_PATH", str(tmp_path / "store"))
    assert frames_of(copies[0], addresses) == expected


@pytest.mark.parametrize(
    ("compiler", "version", "packer"),
    [("gcc", 4, "dwp"), ("gcc", 5, ""), ("clang-14", 5, "llvm-dwp")],
)
def test_split_dwarf(tmp_path, compiler, version, packer):
    source, app = PROGRAMS / "names" / "inlined.c", tmp_path / "build" / "app"
    flags = ["-O2", f"-gdwarf-{version}"]
    app.parent.mkdir()
    output_of(compiler, *flags, "-o", tmp_path / "whole", source)
    output_of(compiler, *flags, "-gsplit-dwarf", "-c", source, cwd=app.parent)
    output_of(compiler, "-o", app, "inlined.o", cwd=app.parent)
    addresses = addresses_of(app)
    expected = frames_of(tmp_path / "whole", addresses)
    assert frames_of(app, addresses) == expected

    moved = app.parent.rename(tmp_path / "moved")
    assert frames_of(moved / "app", addresses) == expected
    if packer:
        output_of(packer, "-o", "app.dwp", "inlined.dwo", cwd=moved)
    else:
        app.parent.mkdir()
        os.mkfifo(app.parent / "inlined.dwo")
    (moved / "inlined.dwo").unlink()
    without = [([], places[-1:]) for _, places in expected]
    assert frames_of(moved / "app", addresses) == (expected if packer else without)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.integers(0, 1 << 20), st.integers(0, 255)), max_size=30))
def test_damaged_dwarf_gives_what_is_left(damage):
    path = build("names/inlined.c", "-O2", "-flto")
    data, start = bytearray(path.read_bytes()), Elf.open(path).section(".debug_aranges").offset
    for position, value in damage:
        data[start + position % (len(data) - start)] = value
    units = Units(Elf(bytes(data)))
    lines, inlined = LineTable(units), InlinedCalls(units)
    assert all(row.line for row in lines.ranges())
    for address in addresses_of(path)[::7]:
        assert inlined.at(address)[1] > address
        assert (lines.at(address) or decode.SourceLine("", 1)).line
