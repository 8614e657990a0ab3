"""The supervisor process: it makes recordings for one caller, one at a time, until that goes.

Because it is a process of its own, the caller loses no children to `waitpid`, may hold the GIL
for as long as it likes, and can be killed with nothing left behind.
"""

from __future__ import annotations

import contextlib
import gc
import os
import resource
from pathlib import Path

from ptcap.capture.backend import Backend, load_backend
from ptcap.capture.host import choose_backend, machine
from ptcap.capture.supervisor import failures
from ptcap.capture.supervisor.channel import Channel, Leaving, Record, Rescued
from ptcap.capture.supervisor.one_recording import Supervision
from ptcap.capture.supervisor.wakeup import Wakeup
from ptcap.errors import PtcapError, name_flags
from ptcap.reader.session.staging import Staging, hidden_beside, remove
from ptcap.reader.session.unfinished import clear_stale

_OBJECTS_BETWEEN_COLLECTIONS = 10_000


def main(descriptor: int) -> None:
    """Serve the caller at the other end of a socket, then exit."""
    name_flags()
    os.set_inheritable(descriptor, False)
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    failures.keep_reserve()
    if not machine.has_pmu():
        load_backend("software")  # while the caller is still putting its request together
    supervisor = _Supervisor(Channel(descriptor))
    try:
        supervisor.serve()
    finally:
        supervisor.close()
    os._exit(0)  # sooner than freeing each object


class _Supervisor:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._wakeup = Wakeup(channel.fileno())
        self._backends: dict[tuple[str, str | None], tuple[Backend, str, str | None]] = {}
        self._cleared: set[Path] = set()  # of stale folders
        self._has_failed = False
        self._image_stores: dict[int, Path] = {}  # by device, since images are hard-linked

    def serve(self) -> None:
        while not self._wakeup.abandoned and not self._has_failed:
            if self._channel.fileno() not in self._wakeup.wait([self._channel.fileno()], 1):
                continue
            request, descriptors = self._channel.receive()
            if request is None:
                return
            if not isinstance(request, Record):
                continue  # it came too late for the last recording
            if not gc.isenabled():
                gc.freeze()  # the modules, so that collections are quick
                gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
                gc.enable()
            if command := request.command:
                ours = dict(zip(command.descriptors, descriptors, strict=True))
                request = request._replace(command=command._replace(descriptors=ours))
            answer = self._answer(request, descriptors)
            if self._has_failed:  # as we exit, the kernel lets go of whatever we still trace
                self._channel.send(Leaving())
            self._channel.send(answer)
            if request.repeated:
                gc.collect(0)  # few objects, but they hold large buffers

    def close(self) -> None:
        for store in self._image_stores.values():
            remove(store)

    def _answer(self, request: Record, descriptors: list[int]) -> object:
        try:
            return self._record(request, descriptors)
        except Exception as error:
            self._has_failed |= not isinstance(error, PtcapError)
            return failures.explain(error)
        finally:
            while descriptors:
                os.close(descriptors.pop())

    def _record(self, request: Record, descriptors: list[int]) -> object:
        backend, name, reason = self._backend(request)
        backend.check(request.options, request.mode)
        supervision = Supervision(request, self._channel, self._wakeup, name, reason)
        self._clear_stale(request)
        try:
            return supervision.run(
                backend, descriptors, self._image_store if request.repeated else None
            )
        finally:
            self._has_failed = supervision.has_failed

    def _clear_stale(self, request: Record) -> None:
        place = Path(request.output).parent if request.output else request.directory
        if place and not request.dry_run and Path(place) not in self._cleared:
            self._cleared.add(Path(place))
            for folder in clear_stale(Path(place)):
                self._channel.send(Rescued(str(folder)))

    def _backend(self, request: Record) -> tuple[Backend, str, str | None]:
        options = request.options
        wanted = "software" if options.engine and options.backend == "auto" else options.backend
        if (wanted, options.perf) not in self._backends:
            quick_start = request.mode == "region" or request.repeated
            name, reason = choose_backend(wanted, perf=options.perf, region=quick_start)
            self._backends[wanted, options.perf] = load_backend(name), name, reason
        return self._backends[wanted, options.perf]

    def _image_store(self, staging: Staging) -> Path:
        import tempfile

        device = staging.path.stat().st_dev
        if not (store := self._image_stores.get(device)) or not store.is_dir():
            temporary = Path(tempfile.gettempdir(), "images")
            beside = temporary if temporary.parent.stat().st_dev == device else staging.path
            store = self._image_stores[device] = hidden_beside(beside)
            store.mkdir(mode=0o700)
        return store
