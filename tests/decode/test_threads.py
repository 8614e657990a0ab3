"""Threads that decode at once share the blocks of the code."""

import threading
from concurrent.futures import ThreadPoolExecutor

from ptcap import decode
from ptcap.decode.code_regions import Region
from tests.decode.listings import Scene


class Turns:
    """Lets two threads run in strict alternation, until one has finished."""

    def __init__(self):
        self._changed = threading.Condition()
        self._waiting, self._over = None, False

    def hand_over(self):
        with self._changed:
            self._waiting = me = threading.get_ident()
            self._changed.notify()
            self._changed.wait_for(lambda: self._over or self._waiting != me)

    def finish(self):
        with self._changed:
            self._over = True
            self._changed.notify()


def test_a_thread_may_be_let_in_whenever_a_block_is_disassembled(tmp_path, monkeypatch):
    code = "a: jz b; b: jnz a; c: js d; nop; d: jns e; nop; e: jo f; nop; f: jno a; syscall"
    scene = Scene(code.replace(": ", ": fnop; "))  # which only Python disassembles
    session = scene.session(tmp_path / "s", f"psb:a {'tnt:nTnTnT ' * 300} tnt:nnnnnn tip_pgd")
    turns, disassemble = Turns(), Region.disassemble

    def disassemble_in_turn(*arguments):
        turns.hand_over()
        return disassemble(*arguments)

    def cover(_):
        try:
            return decode.coverage(session)
        finally:
            turns.finish()

    monkeypatch.setattr(Region, "disassemble", disassemble_in_turn)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(cover, range(2)))
    for coverage in results:
        assert sorted(coverage.blocks.values()) == [1] * 5 + [901] * 2
