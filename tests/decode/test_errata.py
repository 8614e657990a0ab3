"""Each erratum that libipt works around, in a stream that libipt decodes alike."""

import pytest

from ptcap import decode
from tests.decode.listings import BASE, Scene
from tests.decode.sessions import ALDER_LAKE, BROADWELL, GOLDMONT, SKYLAKE
from tests.judges import assert_same_flow, libipt

SKYLAKE_SERVER = 0x55
SCENE = """
    a: nop; b: jz d; c: jz a; d: nop; e: jmp *%rax
    f: nop; g: vmlaunch; h: nop; i: jmp j; hlt; j: jmp k; .balign 256; k: hlt
"""
END = "fup:g tip_pgd"
ERRATA = {
    "BDM70": (BROADWELL, "psb:a tip_pge:d tip:f " + END, "d e f"),
    "BDM64": (BROADWELL, "psb:a tnt:n mode:0x20:2 fup:d tip:f " + END, "a b f"),
    "SKD007": (SKYLAKE, "psb:a tnt:T raw:0f ovf fup:d tip:h fup:i tip_pgd", "a b <overflow> d e h"),
    "SKD010": (SKYLAKE, "psb:a tnt:T ovf tip:h fup:i tip_pgd", "a b <overflow> h"),
    "SKD010, off": (SKYLAKE, "psb:a tnt:T ovf tip_pgd tip_pge:h fup:i tip_pgd", "a b <overflow> h"),
    "SKD010, TSX": (SKYLAKE, "psb ovf mode:0x20:1 fup:h fup:i tip_pgd", "<overflow> h"),
    "SKD022": (SKYLAKE, "psb:f " + END, "f g"),
    "SKL168": (SKYLAKE, "psb:a tsc:9 cyc:4095 psb:a mtc:1 tnt:T fup:e tip_pgd", "a b d"),
    "APL11": (GOLDMONT, "psb:a tnt:T ovf tip_pgd tip_pge:f " + END, "a b <overflow> f"),
    "APL12": (GOLDMONT, "psb:a tnt:T ovf fup:c tip_pge:f " + END, "a b <overflow> f"),
    "SKZ84": (SKYLAKE_SERVER, "psb:a tsc:9 raw:0273123400ffff06 tnt:T fup:e tip_pgd", "a b d"),
}


@pytest.mark.parametrize("erratum", ERRATA)
def test_an_erratum_is_worked_around(tmp_path, erratum):
    model, packets, story = ERRATA[erratum]
    scene = Scene(SCENE)
    if erratum != "SKD022":  # which the usual ending would meet
        packets = packets.replace(END, "fup:g tip:h fup:h tip_pgd")
    session = scene.session(tmp_path / "s", packets, model=model)
    assert scene.story(session) == story
    assert_same_flow(decode.addresses(session), libipt.instructions(session, overflows=True))


@pytest.mark.parametrize(
    ("erratum", "model", "story"),
    [
        ("BDM64", SKYLAKE, "a b <mismatch> f g"),
        ("SKD022", BROADWELL, "f"),
        ("SKD007", ALDER_LAKE, "a b h"),
    ],
)
def test_other_processors_are_taken_at_their_word(tmp_path, erratum, model, story):
    scene = Scene(SCENE)
    session = scene.session(tmp_path / "s", ERRATA[erratum][1], model=model)
    assert scene.story(session) == story


def test_skl014_a_jump_out_of_the_filter_without_its_target(tmp_path):
    scene, only = Scene(SCENE), f"filter {BASE:#x}/0x100".encode()
    session = scene.session(tmp_path / "s", "psb:h tip_pgd", model=SKYLAKE, filter=only)
    assert scene.story(session) == "h i j"
