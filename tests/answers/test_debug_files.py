"""A session keeps its names, and on request its debug files."""

import json
import shutil
import subprocess

import pytest

import ptcap
from ptcap import decode
from ptcap.elf import Elf, SymbolTable
from ptcap.elf.symbol_file import symbols_only
from tests.decode.programs import record
from tests.decode.views import calls_by_name
from tests.support import PROGRAMS, ptcap_command, tool


def made(folder, *commands, flags=""):
    """A stripped `app`, with its debug file beside it."""
    folder.mkdir()
    shutil.copy(PROGRAMS / "names/inlined.c", folder)
    split = "objcopy --only-keep-debug app app.debug"
    strip = "objcopy --strip-all --add-gnu-debuglink=app.debug app"
    for command in (f"gcc -O2 -g {flags} inlined.c -o app", *commands, split, strip):
        name, *arguments = command.split()
        subprocess.run([tool(name), *arguments], cwd=folder, check=True)
    return folder / "app"


def inlined_names(session):
    (main,) = (f.function for f in decode.profile(session).functions if f.function.name == "main")
    file = decode.open_image(session, main.image)
    addresses = (file.address_of(main.offset + at) for at in range(main.size))
    return {call.name for address in addresses for call in file.inlined_at(address)[0]}


@pytest.mark.parametrize("flags", ["", "-Wl,--build-id=none"])
@pytest.mark.parametrize("name", ["app.debug", "store/deep/any name"])
def test_names_outlive_the_debug_file(tmp_path, monkeypatch, flags, name):
    app = made(tmp_path / "build", flags=flags)
    (app.parent / name).parent.mkdir(parents=True, exist_ok=True)
    (app.parent / "app.debug").rename(app.parent / name)
    monkeypatch.setenv("PTCAP_DEBUG_PATH", str(app.parent / "store"))
    session = record(app)
    shutil.rmtree(app.parent)
    assert calls_by_name(decode.profile(session))["main"] == 1


def test_a_recorder_searches_for_names_only_until_it_has_them(tmp_path):
    app = made(tmp_path / "build")
    debug, away = app.with_suffix(".debug"), tmp_path / "away"
    with ptcap.Recorder(backend="software") as recorder:
        sessions = []
        for old, new in [(debug, away), (away, debug), (debug, away)]:
            old.rename(new)
            sessions.append(recorder.run([app]))
    counts = [calls_by_name(decode.profile(session))["main"] for session in sessions]
    assert counts == [0, 1, 1]


@pytest.mark.parametrize("flags", ["", "-m32 -nostdlib -shared"])
def test_the_saved_symbols_are_the_debug_files(tmp_path, flags):
    (tmp_path / "f.c").write_text("static int f(void) { return 1; } int g(void) { return f(); }")
    command = [tool("gcc"), "-g", "-shared", "-fPIC", *flags.split(), "f.c", "-o", "f"]
    subprocess.run(command, cwd=tmp_path, check=True)
    whole = Elf.open(tmp_path / "f")
    small = Elf(b"".join(symbols_only(whole)))
    assert len(small.data) < len(whole.data) / 2
    assert small.build_id == whole.build_id
    assert SymbolTable(small.functions()).symbols == SymbolTable(whole.functions()).symbols


@pytest.mark.parametrize(
    ("flags", "commands"),
    [
        ("", []),
        ("-gsplit-dwarf", []),
        ("-gsplit-dwarf -gdwarf-4", ["dwp -o app.dwp app-inlined.dwo", "rm app-inlined.dwo"]),
        ("", ["cp app twin", "dwz -m shared app twin"]),
    ],
)
def test_whole_debug_files_are_added_on_request(tmp_path, flags, commands):
    app = made(tmp_path / "build", *commands, flags=flags)
    path, build_id = record(app, output=tmp_path / "out").path, Elf.open(app).build_id
    store = app.parent.rename(tmp_path / "store")
    (store / "app.debug").rename(store / "any name")
    assert f"saved    missing  {build_id}" in ptcap_command("debug-files", path).stdout
    assert inlined_names(ptcap.load(path)) == set()

    answer = json.loads(ptcap_command("debug-files", path, "--save", store, "--json").stdout)
    assert str(store / "any name") in answer["saved"]
    assert not any(image["outside"] or image["missing"] for image in answer["images"])
    shutil.rmtree(store)
    copy = ptcap.load(ptcap.load(path).save(tmp_path / "copy"))
    assert inlined_names(copy) == {"total", "checked", "square"}
    ptcap_command("verify", copy.path)


def test_a_missing_part_is_named(tmp_path):
    app = made(tmp_path / "build", "rm app-inlined.dwo", flags="-gsplit-dwarf")
    session = record(app)
    assert "need app-inlined.dwo" in ptcap_command("debug-files", session.path).stdout
    with pytest.raises(ptcap.UsageError, match="does not exist"):
        decode.debug_status(session, [tmp_path / "absent"])


def test_a_link_out_of_the_session_is_neither_read_nor_written_through(tmp_path):
    app = made(tmp_path / "build")
    path = record(app, output=tmp_path / "out").path
    (path / "debug").symlink_to((path / "debug").rename(tmp_path / "elsewhere"))
    before = sorted((tmp_path / "elsewhere").iterdir())
    with pytest.raises(ptcap.SessionError):
        decode.save_debug_files(ptcap.load(path))
    assert sorted((tmp_path / "elsewhere").iterdir()) == before
    shutil.rmtree(app.parent)
    assert decode.debug_status(ptcap.load(path))[0].names is None


def test_names_are_saved_from_a_container_that_has_ended(tmp_path):
    if subprocess.run([tool("unshare"), "-Urm", "true"], capture_output=True).returncode:
        pytest.skip("user namespaces are not allowed")
    app = made(tmp_path / "build")
    (app.parent / ".debug").mkdir()
    script = "mount -t tmpfs none .debug && mv app.debug .debug && exec ./app"
    session = record("unshare", "-Urm", "sh", "-c", script, cwd=app.parent)
    assert not list(app.parent.rglob("app.debug"))
    assert calls_by_name(decode.profile(session))["main"] == 1
