"""A session is written under a hidden name, and gets its own only when it is whole."""

from __future__ import annotations

import contextlib
import errno
import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ptcap.errors import OutputError, SessionError
from ptcap.reader.session import layout

_TAKEN = (errno.ENOTEMPTY, errno.EEXIST, errno.ENOTDIR)


class Staging:
    """The directory `path`, which `commit` renames to `output`.

    With no `output` it is a private temporary directory, which stays where it is: open that with
    `load_temporary`. An output that could not be written is refused at once.
    """

    def __init__(self, output: Path | None, force: bool = False) -> None:
        self.output = None if output is None else Path(os.path.realpath(output))
        self._force = force
        self._numbered = False
        self._made_parents: list[Path] = []
        if output is not None:
            _check_replaceable(Path(output), force)
        try:
            self.path = self._make()
        except OSError as error:
            remove_empty(self._made_parents)
            raise OutputError(
                f"cannot create {output or 'a temporary directory'}: {error.strerror}",
                remedy="choose another place with --output",
            ) from None

    @classmethod
    def numbered(cls, program: str, directory: Path | None = None) -> Staging:
        """Stage `ptcap-NAME-N`. `commit` takes the first free N, whatever else is running."""
        stem = (directory or Path()) / f"ptcap-{plain_name(program)}"
        staging = cls(_first_free(stem))
        staging.output, staging._numbered = stem.absolute(), True
        return staging

    def _make(self) -> Path:
        if self.output is None:
            import tempfile

            return Path(tempfile.mkdtemp(prefix="ptcap-")).absolute()
        with contextlib.suppress(FileNotFoundError):
            os.lstat(self.output)  # fails now for a name that is too long
        self._made_parents = absent_parents(self.output)
        self.output.parent.mkdir(parents=True, exist_ok=True)
        path = hidden_beside(self.output)
        path.mkdir()
        return path

    def commit(self) -> Path:
        """Give the session its name, and return that."""
        if self.output is None:
            return self.path
        hand_to_sudo_user(self.path, *self._made_parents)
        if self._numbered:
            return self._rename_numbered(self.output)
        try:
            _check_replaceable(self.output, self._force)
            replace(self.path, self.output)
        except (OutputError, OSError) as error:
            if isinstance(error, OSError) and error.errno not in _TAKEN:
                cause = f"cannot replace {self.output}: {error.strerror}"
            else:
                cause = f"{self.output} appeared while the session was being made"
            kept = self._rename_numbered(self.output)
            raise OutputError(cause, remedy=f"the session is in {kept}") from None
        return self.output

    def _rename_numbered(self, stem: Path) -> Path:
        try:
            return rename_numbered(self.path, stem)
        except OSError as error:
            raise OutputError(
                f"cannot create {error.filename2}: {error.strerror}",
                remedy=f"the session is in {self.path}",
            ) from None

    def discard(self) -> None:
        """Delete what was staged, unless `commit` has renamed it."""
        remove(self.path)
        remove_empty(self._made_parents)


def rename_numbered(folder: Path, stem: Path) -> Path:
    """Rename a folder to `stem-N`, with the first free N."""
    while True:
        try:
            return folder.rename(_first_free(stem))  # fails on another, which is never empty
        except OSError as error:
            if error.errno not in _TAKEN:
                raise


def absent_parents(path: Path) -> list[Path]:
    """The directories that must be made for `path`, innermost first."""
    return list(itertools.takewhile(_absent, path.parents))


def remove_empty(directories: list[Path]) -> None:
    for directory in directories:
        with contextlib.suppress(OSError):
            directory.rmdir()


def plain_name(path: str) -> str:
    """The last part of a name from a traced program, as a file name that needs no quoting."""
    return re.sub(r"[^A-Za-z0-9._+-]+", "_", path.rpartition("/")[2]).strip("_.")[:64] or "unnamed"


def _absent(path: Path) -> bool:
    return not os.path.lexists(path)


def _first_free(stem: Path) -> Path:
    return next(filter(_absent, (Path(f"{stem}-{n}") for n in itertools.count(1))))


def hidden_beside(output: Path) -> Path:
    """A name for work in progress, on the file system of `output`."""
    return output.with_name(f".ptcap-{os.urandom(6).hex()}")


def _check_replaceable(output: Path, force: bool) -> None:
    if _absent(output):
        return
    try:
        is_session = isinstance(layout.read_manifest(output).get("streams"), list)
    except SessionError:
        is_session = False
    if not is_session:
        raise OutputError(
            f"{output} exists and is not a session",
            remedy="choose a new name with --output; --force replaces only a session",
        )
    if not force:
        raise OutputError(
            f"the session {output} exists", remedy="replace it with --force, or choose another name"
        )


def remove(path: Path) -> None:
    """Delete a file or a tree, if it is there."""
    if path.is_dir() and not path.is_symlink():
        import shutil

        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def replace(fresh: Path, output: Path) -> None:
    """Rename `fresh` to `output`. What was there is deleted only once that has worked."""
    if _absent(output):
        fresh.rename(output)
        return
    old = output.rename(hidden_beside(output))
    try:
        fresh.rename(output)
    except BaseException:
        old.rename(output)
        raise
    remove(old)


def hand_to_sudo_user(tree: Path, *parents: Path) -> None:
    """Under sudo, give a tree and the directories made for it to the user who ran sudo."""
    ids = os.environ.get("SUDO_UID", ""), os.environ.get("SUDO_GID", "")
    if os.geteuid() or not all(map(str.isdecimal, ids)):
        return
    uid, gid = map(int, ids)
    with contextlib.suppress(OSError):  # some file systems have no owners
        if tree.is_dir():
            for _, folders, files, descriptor in os.fwalk(tree, topdown=False):
                for name in (*files, *folders):
                    os.chown(name, uid, gid, dir_fd=descriptor, follow_symlinks=False)
        for path in (tree, *parents):
            os.chown(path, uid, gid, follow_symlinks=False)


@contextlib.contextmanager
def for_sudo_user(path: Path) -> Iterator[None]:
    """Hand over the file that the block creates. One that was there keeps its owner."""
    is_new = _absent(path)
    yield
    if is_new:
        hand_to_sudo_user(path)


def copy_session(source: Path, output: Path, force: bool, link: bool) -> Path:
    """Copy a session. With `link`, its files are shared where the file system allows."""
    import shutil

    from ptcap.reader.files import copy_regular

    def copy(old: str, new: str) -> None:
        layout.require_file(Path(old))
        if link:
            with contextlib.suppress(OSError):
                return os.link(old, new)
        return copy_regular(old, new)

    layout.read_manifest(source)
    if source.resolve() in output.resolve().parents:
        raise OutputError(f"{output} is inside the session", remedy="choose a place outside it")
    staging = Staging(output, force)
    mode = staging.path.stat().st_mode
    try:
        shutil.copytree(source, staging.path, True, copy_function=copy, dirs_exist_ok=True)
        staging.path.chmod(mode)
    except BaseException as error:
        staging.discard()
        if isinstance(error, OSError):
            raise OutputError(f"cannot save the session as {output}: {error}") from None
        raise
    return staging.commit()
