"""Types, from the option and from DWARF."""

import subprocess

import pytest

from ptcap import decode
from ptcap.capture.values import recipes, spec
from ptcap.errors import UsageError
from tests.capture.software.helpers import behaviour, record
from tests.support import tool

CLONED = """
static __attribute__((noinline)) int fixed(int a, int b, double c, const char *d)
{ return a * b + 2 * c + d[b]; }
static __attribute__((noinline)) int split(const int *a, int unused, int b) { return *a * b; }
const char *volatile text = "text";
int main(int n, char **v) { int m = n + 6;
  return fixed(17, n + 2, n / 2.0, text) + split(&m, n, n + 4) - 203; }
"""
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


def test_a_static_c_library_has_the_standard_types_and_a_namesake_has_not(tmp_path):
    source, program = tmp_path / "own.c", tmp_path / "own"
    source.write_text(
        "#include <stdlib.h>\n"
        "double usleep(double x) { return x; }\n"
        "int main(void) { free(malloc(4321)); return usleep(0); }\n"
    )
    subprocess.run([tool("gcc"), "-fno-builtin", "-static", "-o", program, source], check=True)
    session = record([program], values=["malloc", "free"])
    (block,) = decode.calls_with_value(session, 4321)
    assert len(decode.calls_with_value(session, block.result)) == 2
    with pytest.raises(UsageError, match="no DWARF"):
        record([program], values="usleep")


@pytest.mark.parametrize("compiler", ["gcc", "g++"])
def test_a_clone_has_the_arguments_that_dwarf_locates(tmp_path, compiler):
    source, program = tmp_path / "clone.c", tmp_path / "clone"
    source.write_text(CLONED)
    subprocess.run([tool(compiler), "-O3", "-g", "-static", "-o", program, source], check=True)
    session = record([program], values=["fixed", "split"])
    calls = [decode.function_calls(session, name).calls[0] for name in ("fixed", "split")]
    assert ["constprop" in calls[0].function.name, "isra" in calls[1].function.name] == [True] * 2
    assert (calls[0].arguments, calls[0].result) == ((None, 3, 0.5, "text"), None)
    assert (calls[1].arguments, calls[1].result) == ((None, None, 5), None)
    with pytest.raises(UsageError, match=r"the compiler made .*fixed.*\.constprop"):
        record([program], values="fixed(int, int) -> int")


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
