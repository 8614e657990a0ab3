"""Which lines, functions and branches of the source ran, as far as the machine code shows it."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple

from iced_x86 import Decoder, FlowControl, InstructionInfoFactory, OpAccess, Register

from ptcap.decode.x86 import LONGEST_INSTRUCTION
from ptcap.elf import Symbol, demangle
from ptcap.elf.demangling import without_clone_marks, without_parameters
from ptcap.elf.intervals import Intervals
from ptcap.elf.source_lines import LineRange, SourceLine

if TYPE_CHECKING:
    from ptcap.answers.coverage import Coverage
    from ptcap.decode import ImageFile
    from ptcap.elf.inlined_calls import InlinedCall

MAX_WALK = 200  # instructions, in the search for a way around a line
_READS = (OpAccess.READ, OpAccess.COND_READ, OpAccess.NO_MEM_ACCESS)
_PLAIN_FLOW = (FlowControl.NEXT, FlowControl.CONDITIONAL_BRANCH, FlowControl.UNCONDITIONAL_BRANCH)


class Branch(NamedTuple):
    """How often one conditional jump went each way."""

    not_taken: int
    taken: int


@dataclass
class Source:
    """The counts of one source file. Functions go by symbol, with their lines in `starts`."""

    lines: Counter[int] = field(default_factory=Counter)
    calls: Counter[str] = field(default_factory=Counter)
    starts: dict[str, int] = field(default_factory=dict)
    branches: dict[int, list[Branch]] = field(default_factory=lambda: defaultdict(list))
    bypassed: set[int] = field(default_factory=set)  # may have run without their own code
    folded: set[int] = field(default_factory=set)  # share their code with other lines


class Executions:
    """How often the instruction at each link-time address of one image ran."""

    def __init__(self, file: ImageFile, coverage: Coverage) -> None:
        changes: Counter[int] = Counter({0: 0})
        for span, count in coverage.blocks.items():
            if span.image == file.image and (start := file.address_of(span.offset)) is not None:
                changes[start] += count
                changes[start + span.size] -= count
        self._starts = sorted(changes)
        self._counts = list(accumulate(changes[start] for start in self._starts))

    def __getitem__(self, address: int) -> int:
        return self._counts[bisect_right(self._starts, address) - 1]

    def any_in(self, start: int, end: int) -> bool:
        first, last = bisect_right(self._starts, start) - 1, bisect_right(self._starts, end - 1)
        return start < end and any(self._counts[first:last])


class ImageCounter:
    """Adds one image's counts to `sources`. `calls` are those of its functions, by offset."""

    def __init__(
        self,
        file: ImageFile,
        coverage: Coverage,
        calls: Mapping[int, int],
        sources: defaultdict[str, Source],
    ) -> None:
        self._file = file
        self._calls = calls
        self._sources = sources
        self._executions = Executions(file, coverage)
        self._edges: Counter[tuple[int | None, bool]] = Counter()
        for edge, count in coverage.edges.items():
            if edge.image == file.image:
                self._edges[file.address_of(edge.offset), edge.taken] += count
        self._symbols: dict[tuple[str, str], str] = {}  # by file and demangled name
        self._accesses = InstructionInfoFactory()
        self.is_optimised = False

    def count(self) -> bool:
        """False if the image has no lines."""
        stretches: dict[int, list[tuple[list[LineRange], bool]]] = defaultdict(list)
        for rows, is_optimised in self._file.stretches():
            if rows:
                stretches[rows[0].address].append((rows, is_optimised))
        functions: dict[Symbol | None, list[LineRange]] = defaultdict(list)
        optimised: set[Symbol | None] = set()
        for copies in stretches.values():
            if len({_origin(rows[0]) for rows, _ in copies}) > 1:
                self._count_folded([rows for rows, _ in copies], self._has_run(copies[0][0]))
                continue
            rows, is_optimised = copies[0]
            for row in rows:
                functions[symbol := self._file.symbols.at(row.address)].append(row)
                if is_optimised:
                    optimised.add(symbol)
        self.is_optimised = bool(optimised)
        for symbol in self._merged_by_compiler(functions, optimised) & functions.keys():
            self._count_folded([functions.pop(symbol)], has_run=True)
            optimised.discard(symbol)
        for symbol, rows in functions.items():
            self._count_function(symbol, rows[0])
        for symbol, rows in functions.items():
            self._count_lines(rows)
            self._count_branches(rows)
            self._count_inlined(symbol, rows)
        for symbol in optimised:
            self._find_bypassed(symbol, functions[symbol])
        return bool(stretches)

    def _merged_by_compiler(
        self, functions: dict[Symbol | None, list[LineRange]], optimised: set[Symbol | None]
    ) -> set[Symbol | None]:
        """gcc makes a function that equals another its alias if it is static, and else a jump.

        These are the ones whose shared code ran.
        """
        merged: set[Symbol | None] = set()
        for symbol in filter(None, optimised):
            aliases = self._file.symbols.aliases_of(symbol)
            names = {demangle(without_clone_marks(alias.name)) for alias in aliases}
            if len(names) > 1 and all(alias.local for alias in aliases):
                merged.update([symbol] if self._has_run(functions[symbol]) else ())
            elif len(functions[symbol]) == 1 and not self._file.describes(symbol.address):
                for jump in self._instructions(symbol.address, symbol.address + symbol.size):
                    if jump.is_jmp_short_or_near:  # which direct calls are led past
                        twins = [symbol, self._file.symbols.at(jump.near_branch_target)]
                        merged.update(twins if self._executions[jump.near_branch_target] else ())
        return merged - {None}

    def _count_folded(self, copies: list[list[LineRange]], has_run: bool) -> None:
        """Identical functions were given one copy of the code. Nothing says as which it ran."""
        for rows in copies:
            for row in rows:
                if row.is_statement:
                    self._sources[row.file].lines[row.line] += 0
                if has_run:
                    self._sources[row.file].folded.add(row.line)

    def _has_run(self, rows: list[LineRange]) -> bool:
        return any(self._executions.any_in(row.address, row.end) for row in rows)

    def _count_function(self, symbol: Symbol | None, first: LineRange) -> None:
        if not symbol or symbol.address != first.address:
            return
        if symbol.name and ".cold" not in symbol.name and ".part." not in symbol.name:
            name = without_clone_marks(symbol.name)
            self._symbols[first.file, without_parameters(demangle(name))] = name
            called = self._calls.get(self._file.elf.offset_of(symbol.address) or 0)
            # One that was found running, as by `attach`, had been called too.
            self._add_calls(name, first, 0 if called is None else max(called, 1))

    def _count_inlined(self, symbol: Symbol | None, rows: list[LineRange]) -> None:
        copies = {call for row in rows for call in self._file.inlined_at(row.address)[0]}
        for call in copies:
            name, start = self._file.declaration_of(call)
            # gcc splits a function, and may inline the second part back into the first.
            is_own_part = call.call_site == start
            if start and not is_own_part and self._file.symbols.at(call.entry) == symbol:
                name = self._symbols.get((start.file, call.name), name)
                self._add_calls(name, start, self._executions[call.entry])

    def _add_calls(self, name: str, start: SourceLine | LineRange, count: int) -> None:
        source = self._sources[start.file]
        source.starts[name] = min(source.starts.get(name, start.line), start.line)
        source.calls[name] += count

    def _count_lines(self, rows: list[LineRange]) -> None:
        """Within one copy, a line ran as often as the most frequent of its statements."""
        counts: dict[tuple[str, int], Counter[InlinedCall | None]] = defaultdict(Counter)
        for row in rows:
            if row.is_statement:
                by_copy, copy = counts[row.file, row.line], self._copy_of(row, rows[0])
                by_copy[copy] = max(by_copy[copy], self._executions[row.address])
        for (path, line), by_copy in counts.items():
            outside = by_copy.pop(None, 0)  # a statement may be marked just outside its copy
            self._sources[path].lines[line] += max(outside, by_copy.total())

    def _copy_of(self, row: LineRange, first: LineRange) -> InlinedCall | None:
        """The inlined copy whose function starts nearest above the row's line."""
        nearest = first.line if first.file == row.file and first.line <= row.line else 0
        found = None
        for call in self._file.inlined_at(row.address)[0]:
            start = self._file.declaration_of(call)[1]
            if start and start.file == row.file and nearest < start.line <= row.line:
                nearest, found = start.line, call
        return found

    def _count_branches(self, rows: list[LineRange]) -> None:
        for row in rows:
            for jump in self._instructions(row.address, row.end):
                if jump.flow_control == FlowControl.CONDITIONAL_BRANCH and not self._is_guard(jump):
                    branch = Branch(self._edges[jump.ip, False], self._edges[jump.ip, True])
                    self._sources[row.file].branches[row.line].append(branch)

    def _is_guard(self, jump: Any) -> bool:
        """Whether it is the stack protector's, which the source does not have."""
        for address in (jump.next_ip, jump.near_branch_target):
            for call in self._instructions(address, address + 1):
                target = call.is_call_near and self._file.symbols.at(call.near_branch_target)
                if target and target.name.startswith("__stack_chk_fail"):
                    return True
        return False

    def _find_bypassed(self, symbol: Symbol | None, rows: list[LineRange]) -> None:
        """An optimiser may lead a path around code whose outcome it knows, or merge two lines."""
        name = without_clone_marks(symbol.name) if symbol else ""
        was_called = self._sources[rows[0].file].calls[name]  # perhaps as an inlined copy
        if not was_called and not self._has_run(rows):
            return
        lines: dict[SourceLine, list[LineRange]] = defaultdict(list)
        for row in rows:
            if not self._sources[row.file].lines[row.line]:
                lines[SourceLine(row.file, row.line)].append(row)
        owners = Intervals((row.address, row.end, row) for row in rows)
        for (path, line), own in lines.items():
            if not self._surely_idle(own, owners):
                self._sources[path].bypassed.add(line)

    def _surely_idle(self, own: list[LineRange], owners: Intervals[LineRange]) -> bool:
        """Whether a line none of whose statements ran could not have been done another way."""
        code = [one for row in own for one in self._instructions(row.address, row.end)]
        if effects := [one for one in code if self._has_effect(one)]:
            return not any(self._executions[one.ip] for one in effects)
        if any(self._executions[one.ip] for one in code):
            return False
        # Had the line run, so would the next thing with an effect, whichever way it went.
        waiting, seen = [row.address for row in own], set()
        while waiting:
            if (address := waiting.pop()) in seen:
                continue
            seen.add(address)
            if self._executions[address] or len(seen) > MAX_WALK:
                return False
            for one in self._instructions(address, address + 1):
                if one.flow_control == FlowControl.RETURN:
                    return False
                if self._has_effect(one):
                    row = owners.at(address)[0]
                    if row and self._sources[row.file].lines[row.line]:
                        return False
                    continue
                if one.flow_control != FlowControl.NEXT:
                    waiting.append(one.near_branch_target)
                if one.flow_control != FlowControl.UNCONDITIONAL_BRANCH:
                    waiting.append(one.next_ip)
        return True

    def _has_effect(self, instruction: Any) -> bool:
        """Whether it calls, or writes to memory other than the stack."""
        if instruction.flow_control not in _PLAIN_FLOW:
            return bool(instruction.flow_control != FlowControl.RETURN)
        if instruction.flow_control == FlowControl.UNCONDITIONAL_BRANCH:
            target = self._file.symbols.at(instruction.near_branch_target)
            is_tail_call = target and target.address == instruction.near_branch_target
            return bool(target and is_tail_call and ".cold" not in target.name)
        return any(
            used.access not in _READS and used.base not in (Register.RSP, Register.ESP)
            for used in self._accesses.info(instruction).used_memory()
        )

    def _instructions(self, start: int, end: int) -> Iterator[Any]:
        """Those that start in a range."""
        elf = self._file.elf
        if start < end and (offset := elf.offset_of(start)) is not None:
            code = elf.data[offset : offset + end - start + LONGEST_INSTRUCTION]
            for instruction in Decoder(64 if elf.wide else 32, code, ip=start):
                yield instruction
                if instruction.next_ip >= end:
                    return


def _origin(row: LineRange) -> tuple[str, int]:
    """Units may reach one header by different paths."""
    return row.file.rpartition("/")[2], row.line
