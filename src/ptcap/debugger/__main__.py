"""The stub's process, which the extension has gdb start. It ends when gdb closes the pipe."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path

from ptcap.debugger.images.folder import Folder
from ptcap.debugger.pipes import Pipes, refusal
from ptcap.debugger.programs import choose
from ptcap.debugger.replay import Replay
from ptcap.debugger.requests import Requests
from ptcap.debugger.stub import Stub
from ptcap.decode.following import SessionContext
from ptcap.decode.stacks import cursor
from ptcap.decode.stacks.trails import Trails
from ptcap.errors import PtcapError
from ptcap.reader.session.directory import load


def main() -> None:
    settings = json.loads(os.environ["PTCAP_GDB"])
    folder = Path(settings["folder"])
    pipes = Pipes(folder)
    try:
        trails = Trails(SessionContext(load(settings["session"])), cursor.PIECE_SIZE)
        program, tids, first = choose(trails, **settings["start"])
        last_tid = choose(trails, program.pid, None, program.number)[2].tid
        replay = Replay(trails, program, tids, last_tid, Folder(folder), pipes.pause)
        replay.begin(first.tid)
        Stub(pipes, replay, Requests(replay, trails, first.tid, pipes.pause), first.tid).serve()
    except PtcapError as error:
        pipes.reply(0, refusal(error))  # which the extension takes as the reply to any request
    except (EOFError, ConnectionError):
        shutil.rmtree(folder, ignore_errors=True)  # in case gdb was killed
        os._exit(0)  # gdb waits for this, and there is nothing else to tidy


if __name__ == "__main__":
    main()
