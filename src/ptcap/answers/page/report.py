"""The page of a profile, with every view and every thread in it."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from typing import TYPE_CHECKING

from ptcap.answers.coverage import coverage
from ptcap.answers.page import forest, lines
from ptcap.answers.page.catalogue import Catalogue
from ptcap.answers.page.forest import Forest
from ptcap.answers.page.outcome import Alert, alerts
from ptcap.answers.page.processes import process_rows
from ptcap.answers.profile import Tree, profile, profile_by_thread
from ptcap.answers.python_calls import fold_interpreter
from ptcap.decode.image_files import open_image
from ptcap.elf.source_lines import SourceLine
from ptcap.text import printable

if TYPE_CHECKING:
    from concurrent.futures import Executor

    from ptcap.answers.profile import Profile
    from ptcap.decode.schedule import Progress
    from ptcap.reader import Session


class ReportPage:
    """`profile` has the totals, with inlined calls. The script folds those away when asked."""

    def __init__(
        self,
        session: Session,
        tid: int | None,
        executor: Executor | None,
        progress: Progress | None,
    ) -> None:
        self._session, self._tid = session, tid
        self._executor, self._progress = executor, progress
        self._catalogue = Catalogue()
        self.profile, self._trees = profile_by_thread(session, tid, executor, progress)
        self._functions = [entry.function for entry in self.profile.functions]
        self.quoted_files = 0

    def data(self, *, inline: bool, python: bool, quotes: bool) -> dict[str, object]:
        """`inline` and `python` choose the first view. With `quotes`, lines have their text."""
        session, kinds = self._session, {function.kind for function in self._functions}
        has_inline, has_python = "inline" in kinds, "python" in kinds
        forests = {"native": self._forest(self._trees, False)}
        if has_python:
            folded = [Tree(*fold_interpreter(*tree)) for tree in self._trees]
            forests["python"] = self._forest(folded, True)
        clock = session.clock if self.profile.has_time else None
        wrong = alerts(session, self.profile.gaps, self._catalogue)
        return {
            "kind": "report",
            "measures": ["instructions", "time"] if clock else ["instructions"],
            "scales": {"time": clock.mult / (1 << clock.shift)} if clock else {},
            "start": {"inline": inline and has_inline, "python": python and has_python},
            "hasInline": has_inline,
            "forests": forests,
            "parts": process_rows(session, self.profile.threads),
            "alerts": wrong,
            "lines": forest.pack(json.dumps(self._lines(quotes, wrong)).encode()),
        } | self._catalogue.to_json()

    def _forest(self, trees: list[Tree], python: bool) -> dict[str, object]:
        whole = Forest(self._catalogue, ["calls"], ["instructions", "time"])
        for tree in trees:
            whole.add_tally(tree)
        data = whole.to_json()
        if data["leftOut"]:  # so the table cannot be summed from the trees
            data["totals"] = [self._totals(inline, python) for inline in (False, True)]
        return data

    def _totals(self, inline: bool, python: bool) -> list[dict[str, object]]:
        counted: Profile = self.profile
        if python or not inline:
            counted = profile(
                self._session,
                tid=self._tid,
                executor=self._executor,
                progress=self._progress,
                inline=inline,
                python=python,
                tree=False,
            )
        return [
            {
                "function": self._catalogue.number(function),
                "own": {"calls": calls, "instructions": own, "time": time or 0},
                "total": {"instructions": inclusive, "time": inclusive_time or 0},
            }
            for function, calls, own, inclusive, time, inclusive_time in counted.functions
        ]

    def _lines(self, quotes: bool, wrong: list[Alert]) -> dict[str, object]:
        """For each function its files, the busiest first, each with its lines and their counts."""
        session = self._session
        images = dict.fromkeys(f.image for f in self._functions if f.kind == "native" and f.size)
        files = [file for image in images if (file := open_image(session, image)) and file.units]
        if not files:
            return {"files": [], "functions": {}}
        ran = coverage(session, tid=self._tid, executor=self._executor, progress=self._progress)
        paths: dict[str, int] = {}
        numbers: dict[str, set[int]] = defaultdict(set)
        functions: dict[int, object] = {}
        counted = {
            self._catalogue.number(function): counts
            for function, counts in lines.count_lines(files, self._functions, ran).items()
        }
        for frame in (f for alert in wrong for f in alert.get("stack", ()) if f["line"]):
            place = SourceLine(frame["file"], frame["line"])  # a fault may keep it from running
            counted.setdefault(frame["function"], Counter())[place] += 0
        for function, counts in counted.items():
            by_file: dict[int, dict[int, int]] = defaultdict(dict)
            for (path, line), count in counts.items():
                by_file[paths.setdefault(path, len(paths))][line] = count
                numbers[path].add(line)
            busiest = sorted(by_file.items(), key=lambda item: -sum(item[1].values()))
            functions[function] = busiest
        recorded = max(stream.path.stat().st_mtime for stream in session.streams)
        texts = [
            lines.quote(path, numbers[path], recorded) if quotes else "--no-source left it out"
            for path in paths
        ]
        self.quoted_files = sum(isinstance(text, dict) for text in texts)
        return {"files": [*zip(map(printable, paths), texts, strict=True)], "functions": functions}
