"""Names shortened for people."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ptcap.elf import Elf, demangle
from ptcap.elf.short_names import shorten
from tests.support import build

STRING = "std::__cxx11::basic_string<char, std::char_traits<char>, std::allocator<char>>"
VECTOR = "std::vector<std::pair<int, long>, std::allocator<std::pair<int, long>>>"


@pytest.mark.parametrize(
    ("name", "width", "short"),
    [
        ("ns::f(int)", 10, "ns::f(int)"),
        ("a_long_name_from_c", 5, "a_long_name_from_c"),
        (f"parse[abi:cxx11]({STRING} const&)", 40, "parse(std::string const&)"),
        (
            f"{VECTOR}::size() const",
            70,
            "std::vector<std::pair<...>, std::allocator<...>>::size() const",
        ),
        (f"{VECTOR}::size() const", 40, "std::vector<...>::size() const"),
        (f"{VECTOR}::size() const", 5, "...size() const"),
        (f"{VECTOR} ns::make<int>(char)", 30, "ns::make<int>(char)"),
        (f"bool ns::operator< <int>({VECTOR})", 26, "ns::operator< <...>(...)"),
        (f"ns::operator<<(std::ostream&, {VECTOR})", 20, "ns::operator<<(...)"),
        (f"{VECTOR}::operator->() const", 40, "std::vector<...>::operator->() const"),
        (f"{VECTOR}::operator unsigned long()", 45, "std::vector<...>::operator unsigned long()"),
        (f"(anonymous namespace)::run({VECTOR})", 32, "(anonymous namespace)::run(...)"),
        (
            f"ns::run({VECTOR})::'lambda'(int)::operator()(int)",
            9,
            "...run(...)::'lambda'(...)::operator()(...)",
        ),
        (
            "<core::iter::adapters::map::Map<I,F> as core::iter::traits::iterator::Iterator>::fold",
            40,
            "<Map<...> as Iterator>::fold",
        ),
        (
            "std::rt::lang_start::<alloc::string::String>::{closure#0}",
            9,
            "...lang_start::<...>::{closure#0}",
        ),
        ("std::rt::lang_start::{{closure}}", 9, "...lang_start::{{closure}}"),
    ],
    ids=range(16),
)
def test_shortening(name, width, short):
    assert shorten(name, width) == short


def test_a_python_closure_keeps_its_name():
    assert shorten("Parser.rebuild.<locals>.<genexpr>", 32) == "Parser.rebuild.<genexpr>"


@pytest.mark.parametrize("source", ["names/inlined.cpp", "names/inlined.rs"])
def test_real_names_fit_and_keep_their_own(source):
    flags = ("-O0",) if source.endswith(".cpp") else ()
    names = {demangle(symbol.name) for symbol in Elf.open(build(source, *flags)).functions()}
    long = [name for name in names if len(name) > 80]
    assert len(long) > 20
    for name in long:
        outside = name
        for _ in range(20):
            outside = re.sub(r"(::)?<[^<>]*>|\([^()]*\)| const$", "", outside.replace("->", ""))
        assert outside.rpartition("::")[2].split()[-1] in shorten(name)
        assert len(shorten(name)) <= 80


@given(st.lists(st.sampled_from([*"<>()[]{} a", "::", "operator", "decltype"])).map("".join))
def test_any_text_is_taken(name):
    assert shorten(name, len(name)) == name
    assert len(shorten(name, 3)) <= 3 * len(name)
