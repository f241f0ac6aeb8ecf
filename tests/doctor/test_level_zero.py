import pytest

from pdctl.doctor.level_zero import name_codes


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("zeFoo failed with 0x70000003", "OUT_OF_DEVICE_MEMORY"),
        ("zeFoo failed with 0x78000004", "INVALID_ARGUMENT"),
        ("Level Zero returned 2013265921", "UNINITIALIZED"),
        ("L0 error 7800001a", "OVERLAPPING_REGIONS"),
    ],
)
def test_level_zero_codes_are_named(text, name):
    assert name_codes(text) == f"{text} (ZE_RESULT_ERROR_{name})"


def test_other_numbers_are_not():
    assert name_codes("mapped at 0x70000003") == "mapped at 0x70000003"
