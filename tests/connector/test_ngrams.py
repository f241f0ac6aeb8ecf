import random
from array import array

import pytest

from pdctl.connector.ngrams import NgramDrafter


def draft(tokens, limit=8):
    return NgramDrafter(4, 32).draft(array("i", tokens).tobytes(), tokens[-1:], limit)


def generate(prompt, answer):
    """Each step's drafted and accepted tokens."""
    drafter, done, drafted, steps = NgramDrafter(4, 32), 0, [], []
    while done < len(answer):
        accepted = next(
            (at for at, token in enumerate(drafted) if [token] != answer[done + at :][:1]), len(drafted)
        )
        steps.append((len(drafted), accepted))
        sampled, done = answer[done : done + accepted + 1], done + accepted + 1
        drafted = drafter.draft(array("i", prompt + answer[:done]).tobytes(), sampled, 8)
    return steps


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3], []),
        ([1, 2, 3, 9, 1, 2, 3], []),
        ([1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4], [5, 6, 7, 8]),
        ([1, 2, 3, 4, 5, 1, 2, 3, 4, 6, 7, 8, 9, 1, 2, 3, 4], [6, 7, 8, 9]),
        ([*range(20), 4, 5, 6, 7, 99, *range(8)], [*range(8, 16)]),
        ([1, 2] * 3, [1, 2, 1, 2]),
        ([0, *[256] * 5, 7, *[1] * 4], []),
    ],
    ids=["short", "a short match", "a match", "the latest", "the longest", "a cycle", "between tokens"],
)
def test_a_draft_continues_the_best_match(tokens, expected):
    assert draft(tokens) == expected


@pytest.mark.parametrize("limit", [0, 1, 5])
def test_a_draft_keeps_to_the_steps_limit(limit):
    assert draft([*range(30), *range(10)], limit) == [*range(10, 10 + limit)]


def test_drafts_lengthen_while_an_answer_copies():
    text = [*range(100)]
    assert [drafted for drafted, _ in generate(text, text)[:7]] == [0, 0, 0, 0, 4, 8, 8]


def test_drafts_stop_while_they_miss_and_return_with_a_copy():
    chance, text = random.Random(0), [*range(100, 200)]
    phrases = [token for _ in range(50) for token in (1, 2, 3, 4, 5, chance.randrange(1000, 10**6))]
    steps = generate(text, phrases)
    assert 0 < sum(drafted - accepted for drafted, accepted in steps) <= 8
    assert len(generate(text, phrases + text)) - len(steps) < 25
