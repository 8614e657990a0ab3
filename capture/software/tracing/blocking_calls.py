"""What a stopped thread's system call waits for or transfers, read from its arguments."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import math
import os
import select
import stat
import struct
from collections.abc import Iterator

from ptcap.capture.software.thread import Thread
from ptcap.capture.software.tracing.seccomp import Allowance
from ptcap.capture.target.ptrace import Registers

_READ, _WRITE, _READV, _WRITEV, _SENDFILE, _CONNECT, _ACCEPT = 0, 1, 19, 20, 40, 42, 43
_SENDTO, _RECVFROM, _SENDMSG, _RECVMSG, _ACCEPT4, _RECVMMSG, _SENDMMSG = (
    44,
    45,
    46,
    47,
    288,
    299,
    307,
)
_GETRANDOM, _PWRITEV2, _IO_URING_ENTER, _PIDFD_GETFD = 318, 328, 426, 438
_MSG_PEEK, _MSG_DONTWAIT, _MSG_WAITALL, _MSG_FASTOPEN = 0x2, 0x40, 0x100, 0x20000000
_MSG_NOSIGNAL, _MSG_WAITFORONE, _IO_GETEVENTS = 0x4000, 0x10000, (208, 333)
_IORING_ENTER_GETEVENTS, _IORING_ENTER_EXT_ARG, _IORING_ENTER_ABS_TIMER = 1, 8, 32
_SOL_SOCKET, _SO_RCVTIMEO, _SO_SNDTIMEO = 1, 20, 21
_MOST_BYTES = 0x7FFFF000  # that one call transfers
_ENDLESS_DEVICES = {os.makedev(1, minor) for minor in (5, 8, 9)}  # zero, random, urandom
_ONE_BUFFER = {_WRITEV: _WRITE, _PWRITEV2: _WRITE, _SENDMSG: _SENDTO, _RECVMSG: _RECVFROM}
_RECEIVES = (_RECVFROM, _RECVMSG, _RECVMMSG)

WRITES = (_WRITE, _SENDTO, _RECVFROM)  # whose third argument is their size
VECTORS = (_WRITEV, _PWRITEV2, _SENDMSG, _RECVMSG, _SENDFILE)

# They end whenever they are woken. Each has the register with its timeout, and its error then.
_IN_MILLISECONDS = {232: ("r10", 0), 281: ("r10", 0)}  # epoll_wait, epoll_pwait
_WITH_TIMESPEC = {
    128: ("rdx", errno.EAGAIN),  # rt_sigtimedwait
    208: ("r8", 0),  # io_getevents
    220: ("r10", errno.EAGAIN),  # semtimedop
    333: ("r8", 0),  # io_pgetevents
    441: ("r10", 0),  # epoll_pwait2
}
_WAITS = {65, _IO_URING_ENTER, *_IN_MILLISECONDS, *_WITH_TIMESPEC}  # 65 is semop

# So do these, on a socket that has this timeout.
_ON_SOCKETS = {
    **dict.fromkeys(
        (_READ, _READV, _RECVFROM, _RECVMSG, _RECVMMSG, _ACCEPT, _ACCEPT4), _SO_RCVTIMEO
    ),
    **dict.fromkeys((_WRITE, _WRITEV, _SENDTO, _SENDMSG, _SENDMMSG, _SENDFILE), _SO_SNDTIMEO),
    **dict.fromkeys((_CONNECT, _PWRITEV2), _SO_SNDTIMEO),
}


def is_wait(thread: Thread) -> bool:
    """Whether the call is one that the kernel does not resume with the rest of its timeout."""
    number = thread.regs.orig_rax
    is_failure = thread.regs.rax == 2**64 - errno.EINTR or thread.repair is not None
    return number in _WAITS or (number in _ON_SOCKETS and is_failure and _is_socket(thread))


def timeout_of(thread: Thread) -> tuple[float | None, int]:
    """In seconds, or None if it cannot be read; and what the call returns when it has passed."""
    regs, number = thread.regs, thread.regs.orig_rax
    timeout: float | None = math.inf
    error = 0
    if number in _IN_MILLISECONDS:
        milliseconds = ctypes.c_int(regs.r10).value
        timeout = math.inf if milliseconds < 0 else milliseconds / 1000
    elif number in _WITH_TIMESPEC:
        register, error = _WITH_TIMESPEC[number]
        timeout = _timespec(thread, getattr(regs, register))
    elif number == _IO_URING_ENTER:
        if regs.r10 & (_IORING_ENTER_EXT_ARG | _IORING_ENTER_ABS_TIMER) == _IORING_ENTER_EXT_ARG:
            timeout, error = _timespec(thread, *_words(thread, regs.r8 + 16, 1)), errno.ETIME
    elif number in _ON_SOCKETS and _is_socket(thread):
        timeout = _socket_timeout(thread, _ON_SOCKETS[number])
        error = errno.EINPROGRESS if number == _CONNECT else errno.EAGAIN
    return timeout, -error % 2**64


def rest_of_transfer(thread: Thread) -> Registers | None:
    """The next call for what remains of one that would natively do all, or None if nothing does."""
    regs, number, done = thread.regs, thread.regs.orig_rax, thread.regs.rax
    flags = {_SENDTO: regs.r10, _RECVFROM: regs.r10, _SENDMSG: regs.rdx, _RECVMSG: regs.rdx}.get(
        number, 0
    )
    takes_less = (
        number in (_RECVFROM, _RECVMSG) and flags & (_MSG_PEEK | _MSG_WAITALL) != _MSG_WAITALL
    )
    if takes_less or flags & _MSG_DONTWAIT or done >= _MOST_BYTES:
        return None
    rest = Registers.from_buffer_copy(regs)
    if number == _GETRANDOM and done < regs.rsi:
        rest.rdi, rest.rsi = regs.rdi + done, regs.rsi - done
        return rest
    if (
        number == _IO_URING_ENTER
        and _waits_for_completions(regs)
        and not regs.r10 & _IORING_ENTER_EXT_ARG
    ):
        rest.rsi = 0  # all is submitted, so this only waits
        return rest
    if is_over(thread) or (number == _RECVMSG and _takes_control_data(thread)):
        return None
    if number == _SENDFILE and done < regs.r10 and _is_socket(thread):  # a pipe takes what fits
        rest.r10 -= done
        return rest
    for start, size in _buffers(thread):
        if done < size:
            rest.orig_rax = _ONE_BUFFER.get(number, number)
            rest.rsi, rest.rdx = start + done, min(size - done, _MOST_BYTES - regs.rax)
            rest.r10, rest.r8, rest.r9 = flags & ~_MSG_FASTOPEN, 0, 0
            if rest.orig_rax in (_WRITE, _SENDTO) and _may_send(thread):
                rest.orig_rax, rest.r10 = _SENDTO, rest.r10 | _MSG_NOSIGNAL
            is_message = rest.orig_rax == _RECVFROM and not _is_stream(thread)
            return None if is_message else rest
        done -= size
    return None


def may_have_ended_early(thread: Thread) -> bool:
    """Whether a call that cannot be continued has done less than it would have waited for."""
    regs, number = thread.regs, thread.regs.orig_rax
    if number in (_SENDMMSG, _RECVMMSG):
        waits = not regs.r10 & (_MSG_DONTWAIT | _MSG_WAITFORONE)
        return waits and regs.rax < regs.rdx & 0xFFFFFFFF and not is_over(thread)
    if number == _RECVMSG and regs.rdx & (_MSG_PEEK | _MSG_DONTWAIT | _MSG_WAITALL) == _MSG_WAITALL:
        got_control_data = _words(thread, regs.rsi + 40, 1)[0]  # which ends it natively
        is_short = regs.rax < sum(size for _, size in _buffers(thread))
        return is_short and not got_control_data and _is_stream(thread) and not is_over(thread)
    if number == _IO_URING_ENTER:
        return _waits_for_completions(regs)
    return number in _IO_GETEVENTS and regs.rax < regs.rsi


def is_over(thread: Thread) -> bool:
    """Whether the call's descriptor is known not to block, or to have lost its other end."""
    if thread.regs.orig_rax in _ON_SOCKETS:
        with contextlib.suppress(OSError), _borrowed(thread) as descriptor:
            poll = select.poll()
            poll.register(descriptor, 0)
            # What a peer sent before it hung up is still to be received.
            failures = select.POLLERR | select.POLLHUP * (thread.regs.orig_rax not in _RECEIVES)
            has_failed = any(events & failures for _, events in poll.poll(0))
            return has_failed or bool(fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_NONBLOCK)
    return False


def _takes_control_data(thread: Thread) -> bool:
    """A plain call for the rest would throw that away."""
    return _words(thread, thread.regs.rsi + 32, 1) != (0,)


def _may_send(thread: Thread) -> bool:
    """A socket that has taken part of a write raises no SIGPIPE for the rest."""
    return Allowance.SPLIT_VECTORS in thread.process.allowance and _is_socket(thread)


def _waits_for_completions(regs: Registers) -> bool:
    return bool(regs.r10 & _IORING_ENTER_GETEVENTS and regs.rdx & 0xFFFFFFFF)


def _buffers(thread: Thread) -> list[tuple[int, int]]:
    """The address and size of each."""
    regs, number = thread.regs, thread.regs.orig_rax
    status = _status(thread) if number in _ON_SOCKETS else None
    if not status or stat.S_ISREG(status.st_mode):  # no signal cuts a file's transfer short
        return []
    if number in (_WRITE, _SENDTO, _RECVFROM) or (
        number == _READ and status.st_rdev in _ENDLESS_DEVICES
    ):
        return [(regs.rsi, regs.rdx)]
    if number not in _ONE_BUFFER:
        return []
    vector, count = (
        (regs.rsi, regs.rdx) if _ONE_BUFFER[number] == _WRITE else _words(thread, regs.rsi + 16, 2)
    )
    words = _words(thread, vector, 2 * min(count, 1024))
    return list(zip(words[::2], words[1::2], strict=True))


def _words(thread: Thread, address: int, count: int) -> tuple[int, ...]:
    data = thread.process.space.read(address, 8 * count).ljust(8 * count, b"\0")
    return struct.unpack(f"<{count}Q", data)


def _timespec(thread: Thread, address: int) -> float:
    seconds, nanoseconds = _words(thread, address, 2)
    return seconds + nanoseconds / 1e9 if address else math.inf


def _status(thread: Thread) -> os.stat_result | None:
    try:
        return os.stat(f"/proc/{thread.tid}/fd/{thread.regs.rdi & 0xFFFFFFFF}")
    except OSError:
        return None


def _is_socket(thread: Thread) -> bool:
    status = _status(thread)
    return status is not None and stat.S_ISSOCK(status.st_mode)


def _is_stream(thread: Thread) -> bool:
    so_type, sock_stream = 3, 1
    option = _socket_option(thread, so_type)
    return option is not None and option[0] == sock_stream


def _socket_timeout(thread: Thread, name: int) -> float | None:
    option = _socket_option(thread, name)
    return None if option is None else option[0] + option[1] / 1e6 or math.inf


def _socket_option(thread: Thread, name: int) -> tuple[int, int] | None:
    value, size = (ctypes.c_long * 2)(), ctypes.c_uint(16)
    with contextlib.suppress(OSError), _borrowed(thread) as descriptor:
        if not ctypes.CDLL(None).getsockopt(
            descriptor, _SOL_SOCKET, name, value, ctypes.byref(size)
        ):
            return value[0], value[1]
    return None


@contextlib.contextmanager
def _borrowed(thread: Thread) -> Iterator[int]:
    """A copy of the call's descriptor. This takes Linux 5.6."""
    process = os.pidfd_open(thread.pid)
    descriptor = ctypes.CDLL(None).syscall(_PIDFD_GETFD, process, thread.regs.rdi & 0x7FFFFFFF, 0)
    os.close(process)
    if descriptor < 0:
        raise OSError(errno.EBADF, "the descriptor cannot be copied")
    try:
        yield descriptor
    finally:
        os.close(descriptor)
