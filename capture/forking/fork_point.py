"""What a fork server's names stand for: where it forks, what it calls, and what it covers."""

from __future__ import annotations

from ptcap.capture.forking.holding import Holder, threads_refused
from ptcap.capture.forking.messages import Serve
from ptcap.capture.target import procfs
from ptcap.capture.target.code_places import Place, Scope, resolve_filter, resolve_trigger
from ptcap.capture.target.process import Target
from ptcap.errors import UsageError

_INITIALISER = "LLVMFuzzerInitialize"


class Plan:
    """Raises UsageError for a name that it cannot find, before the program has run."""

    def __init__(self, target: Target, request: Serve) -> None:
        self._target, self._request = target, request
        scope = Scope.of(target)
        self._program = program = scope.files[0]
        self.covered = [place for spec in request.filter for place in resolve_filter(spec, scope)]
        if all(place.path != program.image.path for place in self.covered):
            self.covered[:0] = program.code()
        is_at_main = request.fork_at == "main"
        self._fork_point = [] if is_at_main else resolve_trigger(request.fork_at, scope)
        self._function = resolve_trigger(request.persistent, scope) if request.persistent else []
        self._initialiser: list[Place] = []
        if len(self._function) > 1:
            raise UsageError(
                f"{len(self._function)} functions are named {request.persistent}",
                remedy="give the mangled name of one, or its address",
            )
        if self._function and is_at_main:
            home = scope.file(self._function[0].path)
            if home and home.symbols.find(_INITIALISER):
                self._initialiser = resolve_trigger(f"{_INITIALISER}@{home.image.path}", scope)

    def reach(self) -> tuple[Holder, int]:
        """Hold the program at the fork point. The number is the persistent function's address."""
        request = self._request
        holder = Holder(self._target, request.fork_at)
        if self._fork_point:
            holder.run_to(self._fork_point)
        else:
            holder.run_to_main(self._program.image)
        for address in holder.addresses_of(self._initialiser):
            holder.call_with_arguments(address)
        if len(procfs.threads(holder.pid)) > 1:
            raise threads_refused(self._target.argv[0], request.fork_at)
        addresses = holder.addresses_of(self._function)
        if self._function and not addresses:
            raise UsageError(
                f"the file of {request.persistent} is not loaded at {request.fork_at}",
                remedy="give --fork-at a function that runs once it is",
            )
        return holder, addresses[0] if addresses else 0
