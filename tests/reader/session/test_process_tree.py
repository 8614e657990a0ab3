"""The tree of processes, with their arguments and statuses."""

import json
import os
import shutil

import pytest

import ptcap
from ptcap.reader.model import ProcessNote, Target
from ptcap.reader.session.processes import processes_of
from ptcap.reader.session.tasks import TaskEvent
from tests.support import ptcap_command

ODD = "a b\n\x1b[2J\udcff"
SCRIPT = '(exit 3); sh -c "kill -SEGV \\$\\$"; env A=1 true "$1" ""; exec false x'


@pytest.fixture(scope="module")
def shell():
    with ptcap.run(["sh", "-c", SCRIPT, "sh", ODD], backend="software") as session:
        yield session


def tree(path, *options):
    return ptcap_command("info", *options, path).stdout.partition("\nprocesses ")[2]


def test_the_software_backend_knows_every_argument_and_status(shell):
    target = shell.target.argv
    assert [(p.depth, p.commands, p.forked, p.returncode) for p in shell.processes] == [
        (0, [target, ["false", "x"]], False, 1),
        (1, [target], True, 3),
        (1, [["sh", "-c", "kill -SEGV $$"]], False, -11),
        (1, [["env", "A=1", "true", ODD, ""], ["true", ODD, ""]], False, 0),
    ]
    root, *children = shell.processes
    assert root.children == children
    assert all(child.parent is root and child.start < child.end < root.end for child in children)


def test_info_shows_the_tree(shell):
    lines = [line.split(None, 1)[-1] for line in tree(shell.path).splitlines()]
    assert lines[1] == "exit 1             false x  (after sh)"
    assert lines[3] == "killed by SIGSEGV    sh -c 'kill -SEGV $$'"
    assert lines[4].endswith(r"true 'a b\n\x1b[2J\xff' ''  (after env)")
    listed = json.loads(ptcap_command("info", "--json", shell.path).stdout)["processes"]
    assert [(p["argv"], p["returncode"]) for p in listed[3:]] == [(["true", ODD, ""], 0)]


def test_what_is_not_known_is_said(shell, tmp_path):
    extracted = ptcap.extract(shell.path / "perf.data", tmp_path / "extracted")
    assert [(p.name, p.argv, p.status) for p in extracted.processes] == [
        (name, None, "status not known") for name in ("false", "sh", "sh", "true")
    ]
    assert "[false]" in (text := tree(extracted.path))
    assert "no arguments or statuses" in text
    older = shutil.copytree(shell.path, tmp_path / "older")
    (older / "processes.json").unlink()
    root, fork, *rest = ptcap.load(older).processes
    assert (root.argv, root.returncode, fork.argv) == (None, 1, shell.target.argv)
    assert {(p.argv, p.returncode) for p in rest} == {(None, None)}
    assert "only for its target" in tree(older)
    (extracted.path / "tasks.json").write_text("[")
    assert tree(extracted.path).startswith("not known: ")
    assert '"processes": null' in ptcap_command("info", "--json", extracted.path).stdout


def test_a_reused_pid_is_two_processes_and_missed_news_explains_nothing():
    events = [TaskEvent("exec", 1, 7, 7, name="make")]
    for time, names in ((10, ["cc"]), (20, ["env", "ld"])):
        events.append(TaskEvent("fork", time, 8, 8, 7, 7))
        events += [TaskEvent("exec", time + 1, 8, 8, name=name) for name in names]
        events.append(TaskEvent("exit", time + 5, 8, 8, 7, 7))
    notes = [ProcessNote("exec", 11, 8, ["cc", "a.c"]), ProcessNote("exit", 15, 8, None, 2)]
    notes.append(ProcessNote("exec", 21, 8, ["env", "ld"]))
    found = processes_of(events, notes, Target(["make"], 7, None, None, False), [])
    assert [(p.name, p.argv, p.status) for p in found] == [
        ("make", ["make"], "not seen to end"),
        ("cc", ["cc", "a.c"], "exit 2"),
        ("ld", None, "status not known"),
    ]


def test_a_chain_of_any_depth():
    events = [TaskEvent("fork", pid, pid, pid, pid - 1, pid - 1) for pid in range(2, 5000)]
    assert processes_of(events, [], None, [])[-1].depth == 4997


@pytest.mark.parametrize("backend", ["perf", "direct"])
def test_on_hardware(backend, tmp_path):
    """The child lives long enough to be seen."""
    from tests.capture.hardware.rig import CPU, Rig, steps

    rig = Rig(tmp_path, backend)
    child = ["sh", "-c", '"$@"; sleep 0.5; exit 5', "sh", *steps("until", rig.pmu.fed(CPU))]
    session = rig.record(target=["sh", "-c", '"$@"; true', "sh", *child])
    has_statuses = tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 15)
    seen = session.processes[1]
    assert (seen.depth, seen.argv, seen.exited) == (1, child, True)
    assert seen.returncode == (5 if has_statuses else None)
