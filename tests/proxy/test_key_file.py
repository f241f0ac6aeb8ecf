import pytest

from pdctl.errors import BadInputError
from pdctl.proxy.key_file import parse_keys

A, B = "9f2c41d07be3a8556c10e4d9", "sk-Zq8xT3mLw0Rb7YhK2vNc"
CLEAN = f"{A}\talice\n{B}\n"
WORDS = [
    "production",
    "alice",
    "revoked",
    "Team1:",
    "v2",
    "2026-12-31",
    "alice@example.com",
    "2026-12-31T08:00:00Z",
    "ProductionKeys2026",
    "build-server-2024-eu",
    "https://example.com/keys",
    "--------------------",
    "sk-...",
    "|Key|Name|Owner|Since|",
    "**ProductionKeys(2026)**",
    "Updated:2026-12-31T08:00:00Z",
    "Alice.Smith42@Example.com",
]


@pytest.mark.parametrize(
    "text",
    [
        f"# The team's keys\n{CLEAN}  #revoked\tbob\n#\n",
        f"{A}\talice  # since May\n{B} # laptop\n",
        f"{A}\talice\t# since May\n{B}\t# laptop",
    ],
)
def test_comments_are_left_out(text):
    assert parse_keys(text, "keys") == {A: "alice", B: ""}


def test_a_lone_key_takes_a_comment_and_is_revoked_by_one():
    assert parse_keys(f"{A}  # laptop\n", "keys") == {A: ""}
    with pytest.raises(BadInputError, match="does not hold"):
        parse_keys(f"#{A}\n", "keys")


@pytest.mark.parametrize(
    ("text", "line"),
    [
        *[
            (f"{first}\n{CLEAN}", 1)
            for first in ("KEY\tNAME", "Keys:", "key\towner", "Production", "api_keys")
        ],
        *[(f"{first}\n{CLEAN}", 1) for first in ("```", "```text", "---", "[keys]", "key,name", "**keys**")],
        *[(f"{CLEAN}{last}", 3) for last in ("//revoked", f";{A}", "```", "TODO", f"bob\t{A[::-1]}")],
        *[(lone, 1) for lone in (f"{A} laptop", f"alice\t{A}", f'"{A}"', f"{A},alice", f"API_KEY={A}")],
        *[
            (f"{CLEAN}{form % 'Zq8xT3mLw0Rb7YhK2vNc'}", 3)
            for form in ('"%s"', "%s,ci", "ci:%s", "//%s", "|%s|", "**%s**")
        ],
        (f"ci-runner-production-01\t{A}", 1),
        *[(f"{CLEAN}{word}", 3) for word in WORDS],
        *[(lone, 1) for lone in ("key\towner", "alice\thunter2pass")],
        (f"{CLEAN}alice\thunter2pass", 3),
        (f"{CLEAN}//{A}", 3),
        (f"#{A}\nrevoked", 2),
        (f"{A}\talice\n{A}\tbob", 2),
        (f"{A}\t\x1b[2J", 1),
        ("KEY\tNAME\none\talice", 1),
        ("alice\tsk-alice", 1),
        ("alice\talices-secret", 1),
        (f"{A}\talice\tMay", 1),
    ],
)
def test_stray_text_is_refused_with_its_line_and_without_a_key(text, line):
    with pytest.raises(BadInputError, match=f"line {line} of keys") as refusal:
        parse_keys(text, "keys")
    said = f"{refusal.value.message} {refusal.value.fix}"
    assert "openssl rand" in said and not any(word in said for word in (A, "hunter2pass", *WORDS))


@pytest.mark.parametrize(
    "keys",
    [
        {"a key with spaces": ""},
        {"secret": ""},
        {"p@ss#w0rd,!": ""},
        {"xK9$mP2!vL8@qR5#nT3&": "alice", "g^T%zR*e;Wq7(Hd!": "", "Qwhk4mzTrb82!xnVed7p": ""},
        {A: "Alice Smith", B: "alice.smith42@example.com", "sk-1234": "laptop#2"},
        {"/Ab3+x9Qz7Lm2Rt5Vw8Yc==": "", "_x-Drmhze6EPcv0fN_81Bj-n": "", "8402917365abcdef": ""},
        {A: "550e8400-e29b-41d4-a716-446655440000", "12345678-1234-4234-8234-123456789abc": "ci"},
        {"eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJjaSJ9.Zq8x-T3mLw0Rb7_YhK2vNc": "", "qzhwkvnxrtplmbdgfsjcyuae": ""},
    ],
)
def test_random_keys_and_any_lone_key_are_taken(keys):
    assert parse_keys("".join(f"{key}\t{name}\n" for key, name in keys.items()), "keys") == keys
