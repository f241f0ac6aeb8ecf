import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pdctl.text import decode, printable


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_any_saved_form_reads_alike(encoding, newline):
    assert decode(f"café: 1{newline}b: 2{newline}".encode(encoding)) == "café: 1\nb: 2\n"


WINDOWS = "\t\n\x1b" + bytes(range(32, 256)).decode("cp1252", errors="ignore")
seeded = settings(derandomize=True, deadline=None, max_examples=300)


@seeded
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")),
    st.sampled_from(["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]),
)
def test_any_text_loads_as_utf_8_or_with_a_bom(text, encoding):
    assert decode(text.encode()) == decode(f"\ufeff{text}".encode(encoding)) == text


@seeded
@given(st.text(WINDOWS), st.sampled_from(["utf-16-le", "utf-16-be"]))
@example("7828fb47e9559bb553cb15a483662aa", "utf-16-le")
def test_utf_16_needs_no_bom(text, encoding):
    assert decode(f"e{text}".encode(encoding)) == f"e{text}"


@seeded
@given(st.text(WINDOWS), st.sampled_from("é€“ü½"), st.text(WINDOWS))
def test_windows_1252_loads_however_short(before, sign, after):
    text = f"#{before} {sign} {after}"
    assert decode(text.encode("cp1252")) == text


def test_a_comment_in_another_encoding_spares_the_rest(capfd):
    assert decode("# 設定、\nmodel: a\n".encode("shift_jis")).endswith("\nmodel: a\n")
    assert capfd.readouterr().err == ""


def test_a_windows_1252_line_added_after_a_bom_spares_the_first_key():
    assert decode("model: a\n".encode("utf-8-sig") + "# café".encode("cp1252")) == "model: a\n# café"


def test_printable_drops_what_a_terminal_would_act_on():
    assert printable("\x1b[31mred\x1b[0m\x07\r\tü\n\udc80") == "red\tü\n"
