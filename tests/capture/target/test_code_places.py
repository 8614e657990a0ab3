"""--trigger and --filter, judged by objdump and by this process's own loader."""

import ctypes
import mmap
import os
import re
import shutil
import subprocess

import pytest

from ptcap import UsageError
from ptcap.capture.target import procfs
from ptcap.capture.target.code_places import Scope, resolve_filter, resolve_trigger
from tests.support import build, tool


def objdump(path):
    """{name: (address, file offset)} of each function."""
    listing = subprocess.check_output([tool("objdump"), "-dFC", path], text=True)
    heads = re.findall(r"^(\w+) <(.*)> \(File Offset: (\w+)\):$", listing, re.MULTILINE)
    return {name: (int(address, 16), int(offset, 16)) for address, name, offset in heads}


@pytest.fixture(scope="module")
def library():
    return build("hardware/library.c", "-shared", "-fPIC", "-Wl,-soname,library")


@pytest.fixture(scope="module")
def program(library):
    return build("hardware/named.cpp", "-no-pie", str(library))


@pytest.fixture(scope="module")
def env(library):
    return {b"LD_LIBRARY_PATH": bytes(library.parent), b"PATH": b"/usr/bin:/bin"}


@pytest.fixture(scope="module")
def scope(program, env):
    return Scope.at_start(str(program), env, "/")


def where(places):
    return [(place.path, place.offset) for place in places]


@pytest.mark.parametrize(
    ("spec", "functions"),
    [
        ("main", ["main"]),
        ("shapes::area(int, int)", ["shapes::area(int, int)"]),
        ("_ZN6shapes4areaEi", ["shapes::area(int)"]),
        ("shapes::area", ["shapes::area(int)", "shapes::area(int, int)"]),
        ("named@named", ["named"]),
    ],
)
def test_a_function_of_the_program(program, scope, spec, functions):
    expected = [(str(program), objdump(program)[name][1]) for name in functions]
    assert where(resolve_trigger(spec, scope)) == expected
    assert where(resolve_filter(spec, scope)) == expected


def test_a_library_is_found_by_the_targets_environment(library, program, scope):
    expected = [(str(library), objdump(library)["in_library"][1])]
    assert where(resolve_trigger("in_library", scope)) == expected
    with pytest.raises(UsageError, match="there is no function in_library"):
        resolve_trigger("in_library", Scope.at_start(str(program), {}, "/"))


def test_a_library_that_is_loaded_later_is_named_by_its_path(library, tmp_path):
    copy = shutil.copy(library, tmp_path / "a@b ö.so")
    scope = Scope.at_start("/bin/true", {}, str(tmp_path))
    expected = [(str(copy), objdump(library)["in_library"][1])]
    assert where(resolve_trigger("in_library@./a@b ö.so", scope)) == expected
    assert [place.path for place in resolve_filter("./a@b ö.so", scope)] == [str(copy)]


def test_a_script_stands_for_its_interpreter(program, env, tmp_path):
    (tmp_path / "inner").write_text(f"#!/usr/bin/env -S A=1 {program.name} -x\n")
    (tmp_path / "outer").write_text("#! ./inner\n")
    scope = Scope.at_start("outer", env | {b"PATH": bytes(program.parent)}, str(tmp_path))
    assert resolve_trigger("main", scope)[0].path == str(program)


def test_addresses_are_those_of_objdump(program, library, scope):
    address, offset = objdump(program)["main"]
    assert where(resolve_trigger(hex(address), scope)) == [(str(program), offset)]
    for spec in (f"{address:#x}-{address + 16:#x}", f"{address:#x}/16", f"{address:#x}+0x10"):
        assert [place[:3] for place in resolve_filter(spec, scope)] == [(str(program), offset, 16)]
    address, offset = objdump(library)["in_library"]
    assert where(resolve_trigger(f"{address:#x}@library", scope)) == [(str(library), offset)]


def test_a_filter_spans_a_function_or_a_file(program, scope):
    sizes = subprocess.check_output([tool("nm"), "-S", program], text=True)
    (function,) = resolve_filter("named", scope)  # also the name of the program
    assert function.size == int(re.search(r" (\w+) T named\n", sizes)[1], 16)
    (whole,) = resolve_filter(str(program), scope)
    assert all(0 <= offset - whole.offset < whole.size for _, offset in objdump(program).values())
    assert resolve_filter("libc", scope) == resolve_filter("libc.so.6", scope)


@pytest.mark.parametrize("name", ["malloc", "strlen", "memcpy"])
def test_a_running_process_sees_a_function_where_its_loader_binds_it(name):
    """strlen is an ifunc, and memcpy has an old version beside its ifunc."""
    bound = ctypes.cast(ctypes.CDLL("libc.so.6")[name], ctypes.c_void_p).value
    scope, areas = Scope.of_process(os.getpid()), procfs.executable_areas(os.getpid())
    starts = [s.start for p in resolve_trigger(f"{name}@libc", scope) for s in p.spans(areas)]
    assert bound in starts
    (by_address,) = resolve_trigger(hex(bound), scope)
    assert (by_address.address, by_address.spans(areas)) == (bound, [range(bound, bound + 1)])


def test_generated_code_can_be_a_trigger_but_not_a_filter():
    with mmap.mmap(-1, 4096, prot=7) as memory:
        address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        scope = Scope.of_process(os.getpid())
    assert resolve_trigger(hex(address), scope)[0].spans([]) == [range(address, address + 1)]
    with pytest.raises(UsageError, match="is in no file"):
        resolve_filter(f"{address:#x}/8", scope)


@pytest.mark.parametrize(
    ("resolve", "spec", "message"),
    [
        (resolve_trigger, "in_libary", "no function in_libary.*did you mean in_library"),
        (resolve_trigger, "area", r"did you mean shapes::area\?"),
        (resolve_trigger, "zzzzqq", "inlined or stripped"),
        (resolve_trigger, "main@library", "no function main in library"),
        (resolve_trigger, "main@absent.so", "absent.so is not a loaded file.*one of named"),
        (resolve_trigger, "main@ABI_9", "cannot single out version ABI_9"),
        (resolve_trigger, "picked", "is an ifunc.*picked_plain"),
        (resolve_trigger, "0x10", "not within the code"),
        (resolve_trigger, " ", "is empty"),
        (resolve_trigger, "a\0b@c\0", "not a loaded file"),
        (resolve_filter, "0x401000", "is not a range"),
        (resolve_filter, "0x401010-0x401000", "is empty"),
        (resolve_filter, "0x401000/0x9999999", "not within the code"),
        (resolve_filter, "/etc/passwd", "not an ELF file"),
    ],
)
def test_refusals(scope, resolve, spec, message):
    with pytest.raises(UsageError, match=message):
        resolve(spec, scope)


def test_a_program_that_is_not_elf(tmp_path):
    (tmp_path / "junk").write_bytes(b"MZ\0junk")
    with pytest.raises(UsageError, match="it is not an ELF file"):
        Scope.at_start("junk", {}, str(tmp_path))
