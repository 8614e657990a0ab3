import pytest

import ptcap
from ptcap.units import format_size, parse_size, parse_time


@pytest.mark.parametrize(
    "text", ["4M", "4MiB", "4m", "4096k", "4 MB", "4194304", 4 << 20, ".00390625G"]
)
def test_sizes(text):
    assert parse_size(text) == 4 << 20


@pytest.mark.parametrize("text", ["250ms", "0.25s", "250000us", "0.25", 0.25, " 250 MS "])
def test_times(text):
    assert parse_time(text) == pytest.approx(0.25)


@pytest.mark.parametrize("parse", [parse_size, parse_time])
@pytest.mark.parametrize(
    "text", ["", "M", "-1", -1, "1e3", "4 apples", "1,5", float("nan"), "9" * 400]
)
def test_nonsense(parse, text):
    with pytest.raises(ptcap.UsageError, match="write it like"):
        parse(text)


def test_sizes_as_shown():
    assert list(map(format_size, [0, 1023, 1024, 1536 << 10])) == [
        "0 B",
        "1023 B",
        "1 KiB",
        "1.5 MiB",
    ]
