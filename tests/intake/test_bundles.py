"""lldb's bundles, and ptcap's exports coming back."""

import json
import shutil
import subprocess

import pytest

import ptcap
from ptcap.elf.file import Elf
from ptcap.export import export
from tests.decode.pt_model import Tracer
from tests.export.raw import sessions
from tests.export.raw.test_lldb import run_lldb
from tests.intake.flows import blocks, decoded
from tests.reader.builder import TRUNCATED, Builder, psb_block
from tests.support import build

SESSIONS = {
    "threads and a fork": lambda: sessions.recorded("family")[0],
    "rewritten code": lambda: sessions.recorded("rewrite")[0],
    "per CPU": lambda: sessions.per_cpu(True)[0],
    "an exec at one address": lambda: ptcap.run(
        ["env", build("export/census.c", "-O2")],
        backend="software",
        repeatable=True,
        preset="coverage",
        stdout=subprocess.DEVNULL,
    ),
    "a snapshot": lambda: ptcap.run(["sh", "-c", "true"], backend="software", last="8K"),
    "a loss": lambda: ptcap.extract(
        Builder().comm(b"x").trace(psb_block(1), flags=TRUNCATED).trace(psb_block(2)).file()
    ),
}


@pytest.mark.parametrize("name", SESSIONS)
def test_an_export_comes_back_with_the_same_instructions(name, tmp_path):
    session = SESSIONS[name]()
    expected = blocks(session)
    for format in ("lldb", "ptxed"):
        moved = export(format, session, tmp_path / format).path.rename(tmp_path / "moved")
        with ptcap.extract(moved) as again:
            shutil.rmtree(moved)
            assert blocks(again) == expected
            assert (again.times, again.complete) == (session.times, session.complete)
            assert again.is_hardware == session.is_hardware


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """As lldb sees it, with nothing of ptcap's own."""
    path = export("lldb", sessions.recorded("patch")[0], tmp_path_factory.mktemp("b") / "b").path
    (path / "ptcap.json").unlink()
    return path


def changed(bundle, change):
    description = json.loads((bundle / "trace.json").read_text())
    change(description, description["processes"][0])
    (bundle / "changed.json").write_text(json.dumps(description))
    return bundle / "changed.json"


def test_a_bundle_is_read_as_lldb_reads_it(bundle):
    with ptcap.extract(bundle) as session:
        assert decoded(session) == (sessions.recorded("patch")[1], [])
        assert (session.source, session.problems, session.is_hardware) == ("lldb", [], False)


@pytest.mark.parametrize("is_per_cpu", [False, True])
def test_one_that_lldb_saved(is_per_cpu, tmp_path):
    session, flows = sessions.per_cpu(True) if is_per_cpu else sessions.recorded("family")
    exported = export("lldb", session, tmp_path / "ours")
    run_lldb(exported, " -o 'trace save ../saved'")
    ours = json.loads((exported.path / "trace.json").read_text())["processes"]
    (exported.path / "modules").rename(tmp_path / "saved/modules")

    def add_modules(saved, _):
        """lldb saves none for a trace that it has loaded."""
        assert bool(saved["cpus"]) == is_per_cpu
        for process in saved["processes"]:
            process["modules"] = next(p["modules"] for p in ours if p["pid"] == process["pid"])

    with ptcap.extract(changed(tmp_path / "saved", add_modules)) as again:
        assert decoded(again) == (flows, [])


def test_in_a_kernel_bundle_each_cpu_is_a_thread(tmp_path):
    program = build("reader/spin.S")
    trace = Tracer()
    trace.enable(0xFFFFFFFF81000000 + Elf.open(program).entry - 0x400000)
    trace.disable()
    (tmp_path / "pt").write_bytes(trace.data)
    cpus = [{"id": cpu, "iptTrace": "pt", "contextSwitchTrace": "none"} for cpu in (45, 51)]
    description = {"type": "intel-pt", "cpus": cpus, "kernel": {"file": str(program)}}
    (tmp_path / "trace.json").write_text(json.dumps(description))
    with ptcap.extract(tmp_path) as session:
        profile = ptcap.decode.profile(session)
        assert [thread.name for thread in profile.threads] == ["kernel_cpu_45", "kernel_cpu_51"]
        assert [entry.function.name for entry in profile.functions] == ["_start"]
        assert (session.config.kernel, session.config.user) == (True, False)


def test_the_layout_of_lldb_14(bundle):
    def make_old(description, process):
        description["trace"] = {key: description.pop(key) for key in ("type", "cpuInfo")}
        process["threads"][0]["traceFile"] = process["threads"][0].pop("iptTrace")

    with ptcap.extract(changed(bundle, make_old)) as session:
        assert decoded(session) == (sessions.recorded("patch")[1], [])


def test_threads_come_from_the_switches_and_strangers_get_no_code(tmp_path):
    session, flows = sessions.per_cpu(False)
    path = export("lldb", session, tmp_path / "b").path
    unlisted = changed(path, lambda b, _: [p.update(threads=[]) for p in b["processes"]])
    with ptcap.extract(unlisted) as again:
        assert decoded(again) == (flows, [])
    with ptcap.extract(changed(path, lambda b, _: b["processes"].pop())) as again:
        own = {t.tid for t in session.threads if t.pid == session.target.pid}
        assert decoded(again)[0] == {tid: flows[tid] for tid in own}


def test_a_module_that_is_missing_or_wrong(bundle):
    def problems(image=(), **fields):
        path = changed(bundle, lambda _, process: process["modules"][0].update(fields))
        with ptcap.extract(path, image=image) as session:
            return "\n".join(f"{p.kind}: {p.message}; {p.remedy}" for p in session.problems)

    module = json.loads((bundle / "trace.json").read_text())["processes"][0]["modules"][0]
    address = int(module["loadAddress"], 16)
    assert f"ran at {address + 0x1000:#x}"[:-3] in problems(file="gone")
    assert "ran at" not in problems((bundle / module["file"], address), file="gone")
    assert "changed-image" in problems(uuid="AEFB0D59-233F-80FF-6D3C-4DED498534CF-11017B3B")
    assert f":{address:#x}" in problems(loadAddress=address + 0x1000)
    assert not problems(loadAddress=str(address))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda b, p: b.update(type="arm-etm"), "of type 'arm-etm'"),
        (lambda b, p: b.update(processes=[7]), r"processes\[0\] is not an object"),
        (lambda b, p: p.pop("pid"), r"processes\[0\] lacks pid"),
        (lambda b, p: p["modules"][1].update(loadAddress=-1), r"modules\[1\] has -1 as its load"),
        (lambda b, p: p["threads"][0].update(iptTrace="/dev/zero"), "Not a regular file"),
        (lambda b, p: p["threads"][0].update(iptTrace="trace.json"), "no PSB"),
        (lambda b, p: p.update(threads=[]), "no thread or CPU with an iptTrace"),
    ],
)
def test_a_bad_description_is_told_by_its_place(bundle, change, words):
    with pytest.raises(ptcap.PtcapError, match=words):
        ptcap.extract(changed(bundle, change))


def test_an_export_cannot_reach_outside_itself(tmp_path):
    path = export("ptxed", sessions.recorded("patch")[0], tmp_path / "x").path
    notes = json.loads((path / "ptcap.json").read_text())
    notes["mappings"][0]["image"] = "../secret"
    (path / "ptcap.json").write_text(json.dumps(notes))
    with pytest.raises(ptcap.SessionError, match="not a path within"):
        ptcap.extract(path)
