"""`ptcap debug-files`."""

from __future__ import annotations

from pathlib import Path

import click

from ptcap import decode
from ptcap.cli import _show
from ptcap.reader.session.directory import load
from ptcap.text import plural


@click.command("debug-files")
@_show.session_argument
@click.argument("places", metavar="[FILE|FOLDER]...", nargs=-1, type=click.Path(path_type=Path))
@click.option("--save", is_flag=True, help="Copy those that are found into the session.")
@_show.json_option
def command(path: Path, places: tuple[Path, ...], save: bool, as_json: bool) -> None:
    """Show where each image's names and source lines come from, and which are missing.

    A session keeps the names that were on the machine when it was recorded. Lines need whole debug
    files, which it keeps only after --save. They are matched by build-id, under any name.

    \b
    Examples:
      ptcap debug-files out
      ptcap debug-files out --save ~/symbols
    """
    session = load(path)
    saved = decode.save_debug_files(session, places) if save else []
    statuses = decode.debug_status(session, places)
    if as_json:
        images = [
            {**status._asdict(), "image": status.image.filename, "build_id": status.image.build_id}
            for status in statuses
        ]
        _show.echo_json({"path": session.path, "images": images, "saved": saved})
        return

    def place(file: Path | None) -> str:
        return "missing" if not file else "saved" if file.is_relative_to(session.path) else "found"

    lines = [f"{'NAMES':<9}{'LINES':<9}{'BUILD-ID':<42}IMAGE"]
    for image, names, source, _, missing in statuses:
        lines.append(
            f"{place(names):<9}{place(source):<9}{image.build_id or '-':<42}{image.filename}"
        )
        if missing:
            more = f" and {len(missing) - 1:,} more" * (len(missing) > 1)
            lines.append(f"{'':<18}its inlined calls need {missing[0]}{more}")
    if save:
        lines.append(_show.field("saved", plural(len(saved), "debug file")))
    if any(status.outside for status in statuses):
        words = " ".join(map(_show.quoted, (session.path, *places)))
        lines.append(_show.field("next", f"ptcap debug-files --save {words}"))
    if any(not status.names or not status.lines or status.missing for status in statuses):
        fix = "install the debug package, or `debuginfod-find debuginfo BUILD-ID`, or name the file"
        lines.append(_show.field("missing", fix))
    _show.echo_lines(lines)
