"""A session's side-band as perf records again, naming the files of a tree that is made for them.

Every record gets the one trailer of `writer.SampleId`, whatever events were recorded.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from ptcap.export.raw.trace_and_code import copy_file
from ptcap.reader.build.image_search import DELETED
from ptcap.reader.model import KERNEL_PID, Mapping, is_generated
from ptcap.reader.perfdata import records, writer
from ptcap.reader.perfdata.framing import RecordType
from ptcap.reader.session.directory import Session
from ptcap.reader.session.staging import plain_name
from ptcap.reader.session.tasks import ContextSwitch, TaskEvent

ROOT = "root"
_OWN_FOLDER = "/ptcap"
_MAX_DEPTH = 100


class Tree:
    """The images under the paths that they had.

    perf and ptxed read no code for `//anon`, and take `[vdso]` from elsewhere. So those, and any
    file that cannot have its own path, are given one under /ptcap.
    """

    def __init__(self, directory: Path) -> None:
        self._root = directory / ROOT
        self._names: dict[tuple[Path, str], str] = {}
        self._own = 0
        (self._root / _OWN_FOLDER[1:]).mkdir(parents=True)

    @property
    def copies(self) -> dict[Path, str]:
        """Where the export has each image."""
        return {
            image: ROOT + name for (image, _), name in self._names.items() if name.isprintable()
        }

    def mmap(self, mapping: Mapping) -> bytes:
        """The record of a mapping, whose image is now in the tree."""
        who = writer.SampleId(mapping.pid, mapping.tid, mapping.time)
        if mapping.pid == KERNEL_PID:
            name = os.fsencode(mapping.filename)
            body = records.MMAP.pack(*mapping[:5]) + name + bytes(8 - len(name) % 8)
            return writer.record(RecordType.MMAP, body + who.pack(), records.MISC_KERNEL)
        filename, pgoff = mapping.filename, mapping.pgoff
        if mapping.image:
            filename, pgoff = self._place(mapping.image, filename), mapping.image_offset
        elif mapping.executable and (filename.startswith("/") or filename == "[vdso]"):
            filename = f"{_OWN_FOLDER}/missing/{plain_name(filename)}"  # never another's bytes
        return writer.mmap2(
            who,
            addr=mapping.addr,
            size=mapping.len,
            pgoff=pgoff,
            filename=os.fsencode(filename)[:4095],
            prot=mapping.prot,
            flags=mapping.flags,
        )

    def _place(self, image: Path, filename: str) -> str:
        if (image, filename) not in self._names:
            name = filename.removesuffix(DELETED)
            if not self._copy_as(image, name):
                self._own += 1
                name = f"{_OWN_FOLDER}/{self._own}-{plain_name(name)}"
                copy_file(image, self._root / name[1:])
            self._names[image, filename] = name
        return self._names[image, filename]

    def _copy_as(self, image: Path, name: str) -> bool:
        root, *parts = name.split("/")
        special = is_generated(name) or name.startswith((_OWN_FOLDER, "/tmp/perf-"))
        if root or special or DELETED in name or {"", ".", ".."} & {*parts}:
            return False
        if len(parts) <= _MAX_DEPTH:
            copy = self._root.joinpath(*parts)
            with contextlib.suppress(OSError, ValueError):  # another version has the path
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy_file(image, copy)
                return True
        return False


def task_record(event: TaskEvent) -> bytes:
    who = writer.SampleId(event.pid, event.tid, event.time)
    if event.kind in ("name", "exec"):
        return writer.comm(who, os.fsencode(event.name or "")[:255], exec=event.kind == "exec")
    if event.kind == "exit":
        return writer.exit(who, event.ppid or 0)
    return writer.fork(who, event.ppid or 0, event.ptid or 0, found=event.kind == "found")


def history(session: Session, pids: Collection[int]) -> Iterator[Mapping | TaskEvent]:
    """The mappings and task events of `pids` and of the kernel, in the order they happened."""
    done = 0
    for event in (*session.task_events, None):
        upto = event.mappings if event else len(session.mappings)
        yield from (m for m in session.mappings[done:upto] if m.pid in pids or m.pid == KERNEL_PID)
        done = max(done, upto)
        if event and event.pid in pids:
            yield event


def switches(session: Session, cpu: int, pids: Collection[int]) -> Iterator[ContextSwitch]:
    """The switches of a CPU that involve `pids`. Any other task is shown as the idle one."""
    for switch in session.switches.get(cpu, []):
        if switch.kind == "start" or switch.pid in pids or switch.other_pid in pids:
            if switch.pid not in pids:
                switch = switch._replace(pid=0, tid=0)
            if switch.other_pid is not None and switch.other_pid not in pids:
                switch = switch._replace(other_pid=0, other_tid=0)
            yield switch
