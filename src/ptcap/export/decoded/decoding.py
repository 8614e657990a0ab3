"""What the formats that decode the trace share: decoding it, and saying what it lacks."""

from __future__ import annotations

import os
from collections.abc import Iterable

from ptcap import decode
from ptcap.decode import Coverage, Gaps, Image, Profile
from ptcap.decode.model import guess_note
from ptcap.decode.worker_pool import workers
from ptcap.errors import SessionError, UsageError
from ptcap.export._exporter import Request
from ptcap.reader.session.directory import Session
from ptcap.text import plural

LISTED_NAMES = 5


def require_branches(session: Session) -> None:
    if not session.config.branch:
        raise SessionError(
            f"{session.path} was recorded without branches", remedy="record without --pt branch=0"
        )


def require_instructions(session: Session, found: bool) -> None:
    if not found:
        remedy = "`ptcap report` says what is missing"
        raise SessionError(f"{session.path} has no instructions that decode", remedy=remedy)


def profile_of(request: Request, session: Session) -> Profile:
    require_branches(session)
    with workers(session, request.options.jobs) as executor:
        profile = decode.profile(
            session,
            executor=executor,
            progress=request.progress,
            inline=bool(request.options.inline),
        )
    request.notes += [guess_note(profile.guesses)] * bool(profile.guesses)
    require_instructions(session, profile.instructions > 0)
    return profile


def coverage_of(request: Request, session: Session) -> Coverage:
    require_branches(session)
    with workers(session, request.options.jobs) as executor:
        coverage = decode.coverage(session, executor=executor, progress=request.progress)
    require_instructions(session, bool(coverage.blocks))
    return coverage


def note_unseen(request: Request, gaps: Gaps) -> None:
    """Say why more may have run than the export shows."""
    errors = {kind: count for kind, count in gaps.counts.items() if kind != "window"}
    if errors:
        request.notes.append(
            f"the trace has {plural(sum(errors.values()), 'gap')} ({', '.join(errors)}), and what "
            "ran there is left out; `ptcap report` lists them"
        )
    if windows := gaps.counts["window"]:
        request.notes.append(
            f"the trace is only {plural(windows, 'window')} of the run; for all of it, record "
            "without --last, --trigger or --sample"
        )
    if any(session.config.filter for session in request.sessions):
        request.notes.append("what ran outside --filter was not recorded")


def named(name: str, images: Iterable[Image]) -> list[Image]:
    """The images that --binary means: by path, else by file name, else by the start of that."""
    images, last = sorted(images), os.path.basename(name)
    found = (
        [image for image in images if image.filename in (name, os.path.realpath(name))]
        or [image for image in images if image.name == last]
        or [image for image in images if image.name.startswith(f"{last}.")]
    )
    if not found:
        remedy = f"give --binary one of {listed(image.name for image in images)}"
        raise UsageError(f"no code of {name} ran", remedy=remedy)
    return found


def listed(names: Iterable[str]) -> str:
    distinct = sorted(set(names))
    more = f" and {len(distinct) - LISTED_NAMES:,} more" * (len(distinct) > LISTED_NAMES)
    return ", ".join(distinct[:LISTED_NAMES]) + more
