def request(request: int, tid: int, address: int = 0, data: int = 0, /) -> int:
    """ptrace(2). Raises OSError."""

def next_status(seconds: float, /) -> tuple[int, int] | None:
    """The id and wait status of any child or tracee, or None after that time or another signal.

    SIGCHLD must be blocked. Raises ChildProcessError if there is nobody to wait for.
    """
