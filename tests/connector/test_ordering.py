from pdctl.connector.ordering import OLDEST_EVERY, PromptOrder

STEP = 256


def step(turns, remaining):
    """Returns the prompts that it ends."""
    scheduled, budget = {}, STEP
    for name in turns.order(remaining):
        scheduled[name] = min(budget, remaining[name])
        budget -= scheduled[name]
        remaining[name] -= scheduled[name]
    turns.record(scheduled)
    ended = [name for name in scheduled if not remaining[name]]
    for name in ended:
        del remaining[name]
    return ended


def test_a_short_prompt_goes_ahead_of_older_long_ones():
    turns, remaining = PromptOrder(), {"long": 3000, "longer": 4000}
    step(turns, remaining)
    remaining["short"] = 200
    assert step(turns, remaining) == ["short"]


def test_an_endless_flood_of_short_prompts_leaves_the_oldest_its_share():
    turns, remaining = PromptOrder(), {"long": 10 * STEP}
    for number in range(10 * OLDEST_EVERY):
        remaining |= {f"{number}a": 200, f"{number}b": 200}
        step(turns, remaining)
    assert "long" not in remaining
