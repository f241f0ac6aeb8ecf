import pytest

from pdctl.text import decode, printable


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_saved_form_reads_alike(encoding, newline):
    assert decode(f"café: 1{newline}b: 2{newline}".encode(encoding)) == "café: 1\nb: 2\n"


def test_printable_drops_what_a_terminal_would_act_on():
    assert printable("\x1b[31mred\x1b[0m\x07\r\tü\n\udc80") == "red\tü\n"
