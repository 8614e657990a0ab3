"""`ptcap report`, and decoding on executors."""

import json
import multiprocessing
import pickle
import random
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import ptcap
from ptcap import decode
from tests.decode.listings import BASE, Scene
from tests.decode.machine import Machine
from tests.decode.programs import counted, overflowed, program, record
from tests.decode.pt_model import Habits
from tests.decode.sessions import Recording
from tests.decode.views import everything_in
from tests.support import ptcap_command, tool


def report(*options, **checks):
    return ptcap_command("report", counted().path, *options, **checks)


def test_json_has_the_contracts_keys():
    facts = json.loads(report("--json", "--tree").stdout)
    functions = {entry["name"]: entry for entry in facts["functions"]}
    assert facts["instructions"] == sum(entry["instructions"] for entry in facts["functions"])
    assert (facts["errors"], facts["has_hardware_time"], len(facts["threads"])) == ([], False, 4)
    assert functions["leaf"]["calls"] == json.loads(counted().stdout)["leaf"]
    assert functions["leaf"]["image"] == str(program("counted.c", "-O2"))
    assert functions["work"]["inclusive_instructions"] > functions["work"]["instructions"] > 0
    roots = [node for node in facts["tree"] if not node["depth"]]
    assert sum(root["inclusive_instructions"] for root in roots) == facts["instructions"]


def test_the_table_and_the_tree():
    lines = report("--sort", "calls", "-n", 1).stdout.splitlines()
    assert lines[0].endswith("in 4 threads (software trace, so no times)")
    assert "`ptcap export perfetto`" in lines[1]
    assert lines[-3].split() == ["CALLS", "OWN", "%", "INCLUSIVE", "%", "FUNCTION", "IMAGE"]
    calls, *_, name, image = lines[-2].split()
    assert (calls, name, image) == (
        f"{json.loads(counted().stdout)[name]:,}",
        "fibonacci",
        "counted",
    )

    tree = report("--tree", "--min-share", 5).stdout.splitlines()
    columns = {
        name: next(line.index(name) for line in tree if f" {name} " in line)
        for name in ("start_thread", "work", "fibonacci")
    }
    assert columns["fibonacci"] == columns["work"] + 2 == columns["start_thread"] + 4


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        (["--sort", "time"], 2, "no hardware measured time"),
        (["--tid", 1], 2, "no thread 1"),
        (["-j", 0], 2, "not in the range"),
        (["--html", "/nonexistent/report.html"], 1, "cannot write /nonexistent/report.html"),
    ],
)
def test_bad_options_are_named(options, status, message):
    assert message in report(*options, status=status).stderr


def test_a_page_replaces_only_another_page_unless_forced(tmp_path):
    path = tmp_path / "notes.html"
    path.write_text("mine")
    assert "is not a report" in report("--html", path, status=1).stderr
    assert path.read_text() == "mine"
    report("--html", path, "--force")
    report("--html", path)


def test_names_cannot_reach_the_terminal(tmp_path):
    scene = Scene("a: syscall")
    recording = Recording(tmp_path / "s").code(BASE, scene.code).names({"\x1b[2J\udcff": (BASE, 2)})
    path = recording.trace(scene.packets("psb tip_pge:a tip_pgd")).session().path
    for command in ("report", "history"):
        assert "\\x1b[2J\\xff" in ptcap_command(command, path).stdout


def test_a_damaged_session_is_reported(tmp_path):
    copy = ptcap.load(shutil.copytree(counted().path, tmp_path / "s"))
    next(m.image for m in copy.mappings if m.filename.endswith("libc.so.6")).unlink()
    assert "missing-code: " in ptcap_command("report", copy.path).stdout
    copy.streams[0].path.write_bytes(b"")
    for command in ("report", "history", "packets"):
        assert "it has 0 bytes" in ptcap_command(command, copy.path, status=1).stderr


def test_a_stack_of_thousands_of_frames():
    profile = decode.profile(overflowed())
    depth = max(depth for depth, _ in profile.walk())
    (recurse,) = (entry for entry in profile.functions if entry.function.name == "recurse")
    assert depth > recurse.calls > 10_000
    assert pickle.loads(pickle.dumps(profile)).functions == profile.functions


def test_any_number_of_jobs_prints_the_same():
    session = record(tool("gzip"), input=bytes(random.Random(0).choices(b"abcdefgh", k=300_000)))
    assert session.streams[0].size > 4 << 20
    outputs = {
        ptcap_command("report", session.path, "--json", "--tree", f"-j{n}").stdout for n in (1, 3)
    }
    assert len(outputs) == 1


@pytest.fixture
def sessions(tmp_path, cut_every):
    cut_every(2000)
    habits = Habits(mtc=True, cyc=True, returns_across_psb=True)
    machine = Machine(7, habits, ("interrupts", "overflows")).run(20_000)
    return [counted(), machine.session(tmp_path / "s")]


def assert_as_serial(executor, session):
    steps = []
    profile = decode.profile(session, executor=executor, progress=lambda *step: steps.append(step))
    assert everything_in(profile) == everything_in(decode.profile(session))
    assert decode.coverage(session, executor=executor) == decode.coverage(session)
    total = sum(stream.size for stream in session.streams)
    assert len(steps) > 4
    assert (sorted(steps), steps[-1]) == (steps, (total, total))


def test_on_processes_that_share_nothing(sessions):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        for session in sessions:
            assert_as_serial(pool, session)


def test_on_a_dask_cluster(sessions):
    distributed = pytest.importorskip("distributed")
    private = {"host": "127.0.0.1", "dashboard_address": None}
    private["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, **private) as cluster,
        distributed.Client(cluster) as client,
    ):
        for session in sessions:
            assert_as_serial(client.get_executor(), session)
        gathered = client.gather(client.map(decode.coverage, sessions))
    assert gathered == [decode.coverage(session) for session in sessions]


def test_a_worker_that_cannot_see_the_session_says_so(tmp_path):
    session = ptcap.load(shutil.copytree(counted().path, tmp_path / "s"))
    decode.profile(session)
    (session.path / "session.json").unlink()
    with (
        ThreadPoolExecutor(1) as pool,
        pytest.raises(ptcap.SessionError, match="every worker sees"),
    ):
        decode.profile(session, executor=pool)
