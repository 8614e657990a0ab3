"""The process that starts a fork server, answers its agent, and leaves nothing of it behind."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import os
import select
import shutil
import signal
import threading
import time
from typing import NoReturn

from ptcap.capture.forking import memory
from ptcap.capture.forking.fork_point import Plan
from ptcap.capture.forking.installing import install
from ptcap.capture.forking.memory import Question
from ptcap.capture.forking.messages import MEMORY, ORDERS, REPORTS, Held, Kill, Lost, Serve
from ptcap.capture.supervisor import failures
from ptcap.capture.supervisor.channel import Channel
from ptcap.capture.target import procfs, ptrace, repeatable
from ptcap.capture.target.process import Target
from ptcap.errors import RecordingError, name_flags

_SET_CHILD_SUBREAPER = 36
_PATIENCE = 30  # seconds in which to reach the fork point
_GLANCE = 0.5  # seconds between looks at whether the caller and the program live


def main(descriptor: int) -> NoReturn:
    """Serve the caller at the other end of a socket, until either it or the program has gone."""
    name_flags()
    os.set_inheritable(descriptor, False)
    channel = Channel(descriptor)
    request, descriptors = channel.receive()
    if not isinstance(request, Serve):
        os._exit(0)
    supervisor = _Supervisor(channel, request)
    try:
        supervisor.start(dict(zip(request.command.descriptors, descriptors, strict=True)))
        gc.freeze()
        gc.enable()
        supervisor.serve()
    except Exception as error:
        channel.send(failures.explain(error))
    finally:
        supervisor.leave()


class _Supervisor:
    def __init__(self, channel: Channel, request: Serve) -> None:
        self._channel, self._request = channel, request
        self._caller, self._server = os.getppid(), 0
        self._leaving = threading.Lock()
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGALRM, self._give_up)
        for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            signal.signal(number, lambda *_: self._leaving.locked() or self.leave())
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    def start(self, descriptors: dict[int, int]) -> None:
        request = self._request
        theirs = {number: ours for number, ours in descriptors.items() if number >= 0}
        command = request.command._replace(descriptors=theirs, process_group=0)
        with repeatable.fixed_addresses_if_allowed():
            target = Target.launch(command, request.cpu)
        threading.Thread(target=self._listen, daemon=True).start()
        signal.alarm(_PATIENCE)
        plan = Plan(target, request)
        holder, function = plan.reach()
        signal.alarm(0)
        self._pid, self._control = target.pid, memory.control_of(descriptors[MEMORY])
        self._held = Held(0, plan.covered, function or holder.regs.rip)
        if not request.is_native:
            from ptcap.capture.forking.translating import Translations

            self._code = Translations(target.pid, descriptors[MEMORY], self._control, plan.covered)
        install(holder, request, descriptors, self._control, plan.covered, function)
        for descriptor in (descriptors[ORDERS], descriptors[REPORTS], *theirs.values()):
            os.close(descriptor)

    def serve(self) -> None:
        control = self._control
        while True:
            rung = control.doorbell
            while (index := bytes(control.states).find(1)) >= 0:
                control.states[index] = 0
                if (mailbox := control.mailboxes[index]).state == memory.ASKED:
                    self._answer(mailbox)
                    mailbox.state = memory.ANSWERED
                    memory.wake(mailbox, "state")
            memory.wait(control, "doorbell", rung, _GLANCE)
            if control.doorbell == rung and self._has_ended():
                return

    def leave(self) -> NoReturn:
        """Whatever the program has started becomes our child once its parent is dead."""
        self._leaving.acquire()
        with contextlib.suppress(ChildProcessError):
            while True:
                _kill_children(os.getpid())
                while os.waitpid(-1, os.WNOHANG | ptrace.WALL)[0]:
                    pass
                time.sleep(0.001)
        if self._request.folder:
            shutil.rmtree(self._request.folder, ignore_errors=True)
        os._exit(0)

    def _answer(self, mailbox: memory.Mailbox) -> None:
        question, words, control = mailbox.question, mailbox.words, self._control
        if question == Question.TRANSLATE:
            start = time.monotonic_ns()
            words[0] = self._code.translate(words[0], mailbox.tid)
            words[1] = time.monotonic_ns() - start
        elif question == Question.LOCATE:
            words[:] = self._code.locate(words[0])
        elif question == Question.DISTRUST:
            self._code.distrust(*words)
        elif question == Question.CONFINE:
            from ptcap.capture.forking.sandboxes import forbids_the_agent

            words[0] = forbids_the_agent(mailbox.tid, words[0])
        elif question == Question.KILL:
            _kill_children(self._server)
        elif question == Question.MARK:
            self._channel.send(Lost(words[0]))
        elif not self._server:
            self._server = control.server
            self._channel.send(self._held._replace(pid=self._server))
        else:
            control.is_untidy = control.translating = 0
            for index in range(1, memory.MAILBOXES):
                control.mailboxes[index].state = memory.FREE
            self._code.tidy()

    def _has_ended(self) -> bool:
        while pid := os.waitpid(-1, os.WNOHANG | ptrace.WALL)[0]:
            if pid == self._pid:
                return True
        return False

    def _listen(self) -> None:
        poll = select.poll()
        poll.register(self._channel, select.POLLIN)
        while os.getppid() == self._caller:
            if poll.poll(_GLANCE * 1000):
                if not isinstance(self._channel.receive()[0], Kill):
                    break
                _kill_children(self._server)
                self._channel.send(Kill())
        self.leave()

    def _give_up(self, *_: object) -> None:
        name = self._request.command.argv[0]
        raise RecordingError(
            f"{name} did not reach {self._request.fork_at} in {_PATIENCE} s",
            remedy="give --fork-at a function that it calls with an empty input",
        )


def _kill_children(parent: int) -> None:
    try:
        children = procfs.children(parent)
    except OSError:
        from ptcap.capture.target.processes import with_descendants

        children = list(with_descendants([parent]) - {parent})
    for pid in children:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
