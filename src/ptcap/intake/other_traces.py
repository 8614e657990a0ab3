"""Making a session of a trace that is not in a perf.data."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from ptcap.errors import NoTraceError
from ptcap.intake import fit, lldb_bundle, own_export
from ptcap.intake.given_code import Code, given
from ptcap.intake.inputs import Bare, Described, parse_cpu
from ptcap.intake.survey import Survey, whole_trace
from ptcap.reader.build.from_parts import Parts, build
from ptcap.reader.build.streams import Owner
from ptcap.reader.problems import Problem
from ptcap.reader.session.amend import add_problems

if TYPE_CHECKING:
    from ptcap.intake import Options
    from ptcap.reader.build.split_recording import Progress

BARE_ID = 1  # of the process and the thread, which a bare stream does not name


def fill(
    directory: Path, found: Bare | Described, options: Options, progress: Progress | None
) -> None:
    cpu, images = parse_cpu(options.cpu_model), [given(spec) for spec in options.image]
    modules: list[Code] = []
    if isinstance(found, Bare):
        parts = _of_bare(found)
    elif exported := own_export.read(found.path):
        parts = exported
    else:
        parts, modules = lldb_bundle.read(found.path, options.sysroot)
    parts.cpu = cpu or parts.cpu
    if parts.config and not images:  # a session of ours, whose mappings are beyond doubt
        build(directory, parts, progress)
        return

    survey = Survey(parts)
    if not survey.has("PSB"):
        raise NoTraceError(
            "the bundle's traces have no PSB packet, at which decoding could begin",
            remedy="record again, with a larger buffer",
        )
    parts.config = parts.config or survey.config()
    images = [fit.placed(image, survey, parts.problems) for image in images]
    fit.check_given(images, survey, is_all=isinstance(found, Bare))
    # Each process of a bundle gets them, before anything happens.
    added = [m._replace(pid=pid, tid=pid) for pid in parts.pids for c in images for m in c.mappings]
    if parts.source == own_export.SOURCE:
        parts.mappings[:0] = added
        parts.tasks = [t._replace(mappings=t.mappings + len(added)) for t in parts.tasks]
    else:
        parts.mappings += added
    build(directory, parts, progress)
    add_problems(directory, list(fit.problems(directory, parts, survey, [*images, *modules])))


def _of_bare(bare: Bare) -> Parts:
    parts = Parts("bare", [whole_trace(Owner(None, BARE_ID), BARE_ID, bare.data)])
    if bare.is_cut:
        message = "the trace is unfinished: its compressed form was cut"
        parts.problems.append(Problem("unfinished", message, remedy="copy all of it"))
    return parts
