"""The rows in which set-ups take turns at one fixed load."""

import json
from dataclasses import replace
from statistics import mean, median

from benchmarks.split import probes, turns
from benchmarks.split.results import DRAFTING, LARGE, LARGE_STEP, MATCHED, ONE, PLAIN, SPLIT
from benchmarks.split.session import CONTEXT, MIN_ROUNDS, Session
from pdctl.bench.experiments.lineup import in_turn
from pdctl.bench.experiments.steps import Trial, best_step, size_for
from pdctl.bench.loadgen.generator import Sending
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.loadgen.server import BenchServer
from pdctl.errors import PdctlError

# Lengths are given as the seconds that they take one engine on all the cores.
LONG_PROMPT_SECONDS, STREAM_SECONDS = 6.0, 3.0
STREAMS = 4
BLOCK = 128  # vLLM's on CPUs; only whole blocks are cached
FORECAST_PROMPT = 512

CODE = """def summarise(orders, discount):
    total = 0
    for order in orders:
        if order.cancelled or not order.items:
            continue
        price = sum(item.price * item.count for item in order.items)
        if order.customer.is_member:
            price = price * (1 - discount)
        total = total + price + order.shipping
    return {"orders": len(orders), "total": round(total, 2)}"""
COPYING = f"Repeat this code, but rename the function to report.\n\n```python\n{CODE}\n```"
PROSE = (
    "Explain in a few paragraphs why the seasons change.",
    "Write a story about a lighthouse keeper who finds a letter.",
    "Describe at length how bread is made.",
    "What should I think about before I adopt a dog?",
)
SPECULATION_TOKENS = 128  # enough for the whole function, and for prose to repeat a phrase


def prompt(session: Session) -> None:
    tokens = session.prompt_for(LONG_PROMPT_SECONDS)
    session.journal.explain("prompt", f"The prompt has {tokens:,} tokens.")
    session.measure([SPLIT, ONE], lambda server, _: {"prompt": probes.first_token(server, tokens)})


def stream(session: Session) -> None:
    tokens = session.answer_for(STREAM_SECONDS)
    session.journal.explain("stream", f"The figure is the median of {tokens - 1} gaps.")
    session.measure([SPLIT, ONE], lambda server, _: {"stream": probes.token_gap(server, 1, tokens)})


def chats(session: Session) -> None:
    longest, answer = session.prompt_for(LONG_PROMPT_SECONDS) // 16, session.answer_for(STREAM_SECONDS)
    requests = [BenchRequest(longest // part, answer) for part in (8, 4, 2, 1) * 2]
    session.journal.explain(
        "chats", f"They have {longest // 8} to {longest} tokens, and answers of {answer}."
    )
    session.measure([SPLIT, ONE], lambda server, _: {"chats": probes.all_at_once(server, requests)})


def burst(session: Session) -> None:
    requests = [BenchRequest(session.prompt_for(LONG_PROMPT_SECONDS) // 4, 2)] * 4
    session.journal.explain("burst", f"Each prompt has {requests[0].input_len:,} tokens.")
    session.measure([SPLIT, ONE], lambda server, _: {"burst": probes.all_at_once(server, requests)})


def gaps(session: Session) -> None:
    journal, tokens = session.journal, session.prompt_for(LONG_PROMPT_SECONDS)
    steps = journal.results.step_tokens
    journal.explain("gaps", f"The prompt has {tokens:,} tokens. The gaps are those until its first token.")

    def disturb(name: str, step_tokens: int | None, length: int = tokens) -> turns.Disturbance:
        with session.turn(name, step_tokens) as server:
            return turns.disturb_streams(server, length, STREAMS, CONTEXT // 2)

    def trial(step_tokens: int) -> Trial:
        held = disturb(MATCHED, step_tokens, min(tokens, 8 * step_tokens)).p95_gap
        journal.note(f"{step_tokens}-token steps give a gap of {held:.3g} s, for the split's {wanted:.3g}")
        return Trial(held / wanted)

    # One turn's p95 is nearly its longest gap, so a single stall would hand the rival far larger steps.
    wanted = median(disturb(SPLIT, None).p95_gap for _ in range(MIN_ROUNDS))
    size, found = best_step(size_for(wanted, session.costs), trial)
    # Where no size is as smooth as the split, the smallest comes closest.
    steps |= {MATCHED: size if found.holds else size_for(0, session.costs), LARGE: LARGE_STEP}
    for number in session.rounds():
        for name in in_turn([SPLIT, MATCHED, LARGE], number):
            disturbance = disturb(name, steps.get(name))
            journal.results.disturbances.setdefault(name, []).append(disturbance)
            journal.record(f"gap {name}", disturbance.p95_gap)
            journal.record(f"beside streams {name}", disturbance.first_token)
            journal.record(f"speed {name}", tokens / disturbance.first_token)


def follow_up(session: Session) -> None:
    tokens = session.prompt_for(LONG_PROMPT_SECONDS)
    # The worst case: nearly a whole block of the history is not cached.
    history_tokens, answer = max(BLOCK, tokens // BLOCK * BLOCK) - 2, 8
    sizes = replace(turns.FULL_SIZE, long_prompt=tokens)
    delay = 0.3 * tokens * session.costs.prefill_per_token
    session.journal.explain(
        "follow-up",
        f"A few words follow {history_tokens:,} tokens, while prefill reads another prompt of {tokens:,}.",
    )
    with session.turn(SPLIT) as server:
        history = turns.converse(server, [turns.words(history_tokens - answer)], answer)

    def probe(server: BenchServer, _: int) -> dict[str, float]:
        found = turns.behind_long_prompt(server, [*history, turns.words(turns.FEW_WORDS)], sizes, delay)
        return {"follow-up longest": found.longest_gap, "follow-up median": found.median_gap} if found else {}

    session.measure([SPLIT], probe)
    if f"follow-up longest {SPLIT}" not in session.journal.results.figures:
        raise PdctlError("the long prompt always ended before the follow-up was sent")


def _answer_speed(server: BenchServer, *questions: str) -> float:
    """The mean of answers that run at once."""
    texts = [f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n" for question in questions]
    requests = [BenchRequest(len(text) // 4, SPECULATION_TOKENS, text=text) for text in texts]
    outcomes = probes.send(server, requests, Sending(ignore_eos=False))  # past its end, an answer loops
    if not all(each.tpot for each in outcomes):
        raise PdctlError("an answer ended at once")
    return mean(1 / each.tpot for each in outcomes)


def speculation(session: Session) -> None:
    session.journal.explain(
        "speculation",
        f"The model is {session.rig.model}, and answers have up to {SPECULATION_TOKENS} tokens.",
    )

    def probe(server: BenchServer, _: int) -> dict[str, float]:
        return {"copying": _answer_speed(server, COPYING), "prose": _answer_speed(server, *PROSE)}

    session.measure([PLAIN, DRAFTING], probe)


def read_forecast(session: Session, name: str) -> None:
    """Before any engine starts, since `plan` may time the machine."""
    forecast = json.loads(session.rig.command("plan", "--json"))["forecast"]
    session.journal.record(f"forecast prompt {name}", forecast["prompt_tokens_per_second"])
    session.journal.record(f"forecast gap {name}", forecast["token_gap_seconds"])


def check_forecast(session: Session, name: str) -> None:
    session.journal.explain("forecast", f"Requests are alone, and the prompt has {FORECAST_PROMPT} tokens.")

    def probe(server: BenchServer, _: int) -> dict[str, float]:
        speed = FORECAST_PROMPT / probes.first_token(server, FORECAST_PROMPT)
        return {"measured prompt": speed, "measured gap": probes.token_gap(server, 1, 12)}

    session.measure([name], probe)
