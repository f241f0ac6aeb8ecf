import pytest
from hypothesis import given
from hypothesis import strategies as st

from pdctl.units import GIB, MIB, format_cpu_list, format_size, parse_cpu_list, parse_size


@pytest.mark.parametrize("text", ["40G", "40 GiB", "40Gi", "40gb", "40\xa0GiB", "40960M", "40.0G"])
def test_spellings_of_one_size(text):
    assert parse_size(text) == 40 * GIB


def test_sizes_are_exact():
    assert parse_size("1.5GiB") == 1536 * MIB
    assert parse_size(f"{2**55 + 1}B") == 2**55 + 1


@pytest.mark.parametrize("text", ["", "40", "G", "-1G", "1,5G", "4e3M", "40 GiBs"])
def test_what_is_no_size(text):
    with pytest.raises(ValueError, match="40GiB"):
        parse_size(text)


def test_format_size():
    assert [format_size(size) for size in (0, 1536 * MIB, 2 * GIB)] == ["0 B", "1.5 GiB", "2 GiB"]


def test_ranges_may_overlap_and_come_in_any_order():
    assert parse_cpu_list("8, 0 - 3,2-4,1,") == (0, 1, 2, 3, 4, 8)
    assert len(parse_cpu_list("0-65535," * 5000)) == 65536


@pytest.mark.parametrize("text", ["3-1", "-1", "a", "0-65536", "1 2", "1.5"])
def test_what_is_no_cpu_list(text):
    with pytest.raises(ValueError, match=r"list of ids|upwards"):
        parse_cpu_list(text)


@given(st.sets(st.integers(0, 40)))
def test_cpu_lists_round_trip(ids):
    assert parse_cpu_list(format_cpu_list(ids)) == tuple(sorted(ids))
