"""Types, from the option and from DWARF."""

import subprocess

import pytest

from ptcap import decode
from ptcap.capture.values import recipes, spec
from ptcap.errors import UsageError
from tests.capture.software.helpers import behaviour, record
from tests.support import tool

CPP = """
#include <string>
#define KEPT __attribute__((noipa))
struct Owner { long held; ~Owner() { asm(""); } };
struct Plain { float x, y; };
struct Table {
    KEPT long find(const std::string &, unsigned char wanted) { asm(""); return wanted + base; }
    long base = 1;
};
KEPT std::string name_of(int n) { return std::to_string(n); }
KEPT Owner make(long n) { asm(""); return {n}; }
KEPT int take(int before, Owner, int after) { asm(""); return before + after; }
KEPT double scale(Plain p, double by) { return p.x * by; }
KEPT long twice(long n) { return 2 * n; }
KEPT double twice(double n) { return 2 * n; }
int main(int one, char **)
{
    volatile double sum = Table().find("key", 200 * one) + name_of(7 * one).size();
    sum = take(one, make(5 * one), 2 * one) + scale({1.5f * one, 2}, 4. * one);
    sum = twice(3L * one) + twice(0.25 * one);
    return sum < 0;
}
"""


def types(text):
    name, signature = spec.parse(text)
    return name, signature and ([p.type for p in signature.parameters], signature.result)


def test_specs():
    assert types(" malloc ") == ("malloc", None)
    assert types("Less::operator()") == ("Less::operator()", None)
    assert types("f()") == ("f", ([], None))
    assert types("open(str,int)->int") == ("open", (["str", "i32"], "i32"))
    given = "a::f@libx.so(const char *, FILE*, unsigned  long, float) -> void"
    assert types(given) == ("a::f@libx.so", (["str", "ptr", "u64", "f32"], None))


@pytest.mark.parametrize(
    "text", ["", "f(", "(int)", "f -> int", "f(int,)", "f(thing)", "f() ->", f"f({'int,' * 16}int)"]
)
def test_bad_specs(text):
    with pytest.raises(UsageError):
        spec.parse(text)


def test_arguments_beyond_the_registers_are_on_the_stack():
    _, signature = spec.parse(f"f({'double,' * 9}{'long,' * 6}str)")
    sources = [source for _, source in recipes.locate(signature)]
    assert sources == [*range(16, 24), 32, 7, 6, 2, 1, 8, 9, 33]


@pytest.mark.parametrize(
    ("flags", "values", "problem"),
    [
        (["-g0"], "square", "no DWARF"),
        (["-g1"], "square", "no DWARF"),
        (["-g"], "squar", "no function squar"),
        (["-g"], ["square", "square(int)"], "twice"),
    ],
)
def test_refusals(flags, values, problem):
    with pytest.raises(UsageError, match=problem):
        record([behaviour("values.c", *flags), "types"], values=values)


def test_a_clone_is_not_given_the_types_of_its_function(tmp_path):
    source, program = tmp_path / "clone.c", tmp_path / "clone"
    source.write_text(
        "static __attribute__((noinline)) int f(int a, int b) { return a * b; }\n"
        "int main(int n, char **) { return f(0x11, n) != 0x11; }"
    )
    subprocess.run([tool("gcc"), "-O3", "-g", "-o", program, source], check=True)
    with pytest.raises(UsageError, match=r"f\.constprop"):
        record([program], values="f(int, int)")
    with pytest.raises(UsageError, match="the compiler made"):
        record([program], values="f.constprop.0")


def test_cpp(tmp_path):
    source, program = tmp_path / "types.cpp", tmp_path / "types"
    source.write_text(CPP)
    subprocess.run([tool("g++"), "-O1", "-g", "-static", "-o", program, source], check=True)
    session = record([program], values=["Table::find", "name_of", "make", "take", "scale", "twice"])

    def values(name):
        (call,) = decode.function_calls(session, name).calls
        return call.arguments, call.result

    (*_, wanted), result = values("Table::find")
    assert (wanted, result) == (200, 201)
    assert values("name_of") == ((7,), None)
    assert values("make") == ((None,), None)
    assert values("take") == ((1, None, None), 3)
    assert values("scale") == ((None, 4.0), 6.0)
    assert values("twice(long)") == ((3,), 6)
    assert values("twice(double)") == ((0.25,), 0.5)

    session = record([program], values=["twice(double)", "scale(Plain, double)"])
    assert (values("twice(long)"), values("twice(double)")) == ((None, None), ((0.25,), 0.5))
    assert values("scale") == ((None, 4.0), 6.0)
    with pytest.raises(UsageError, match="overloads"):
        record([program], values="twice(int)")
