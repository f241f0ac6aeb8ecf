"""What `make demo` runs: start a pair, stream one answer, show the proof, stop. demo.py [MODEL]."""

import json
import os
import shlex
import subprocess
import sys
import time
from typing import Any

import httpx

from pdctl.engine.metrics import EngineMetrics, parse_metrics
from pdctl.units import format_size

PDCTL = [sys.executable, "-m", "pdctl"]
PLACES = ("harbour", "mill", "orchard", "quarry", "bridge", "market", "lighthouse")
GOODS = ("fish", "flour", "apples", "stone", "timber", "cloth", "oil")
# Only the prompt's first block holds the answer, and decode never computes that block.
FACT = "The harbour master's name is Marlow."
QUESTION = "What is the harbour master's name, and which goods does the town trade?"


def long_prompt(max_model_len: int) -> str:
    log = (
        f"On day {day + 1}, {day * 7 % 23 + 2} carts of {GOODS[day % 7]} left the {PLACES[day % 7]}."
        for day in range(min(50, (max_model_len - 128) // 32))
    )
    return "\n".join([FACT, *log, "", QUESTION])


def stream_answer(http: httpx.Client, status: dict[str, Any]) -> None:
    prompt = long_prompt(status["max_model_len"])
    body = {"model": status["model"], "max_tokens": 64, "temperature": 0, "stream": True}
    print(f"\n== A prompt of {len(prompt.splitlines())} lines\n\n> {FACT}\n> ...\n> {QUESTION}\n")
    # A base model has no chat template, and refuses chat.
    for route, question in (
        ("chat/completions", {"messages": [{"role": "user", "content": prompt}]}),
        ("completions", {"prompt": prompt}),
    ):
        with http.stream("POST", f"{status['url']}/v1/{route}", json=body | question) as reply:
            if reply.is_error:
                refusal = reply.read().decode()
                continue
            for line in reply.iter_lines():
                if line.startswith("data: {"):
                    chunk = json.loads(line.removeprefix("data: "))
                    choice = chunk["choices"][0] if "choices" in chunk else sys.exit(f"error: {line}")
                    print(
                        choice.get("text") or choice.get("delta", {}).get("content") or "", end="", flush=True
                    )
            return print()
    sys.exit(f"error: the request was refused: {refusal}")


def decode_metrics(http: httpx.Client, status: dict[str, Any]) -> EngineMetrics:
    decode = next(each for each in status["instances"] if each["role"] == "decode")
    return parse_metrics(http.get(f"{decode['url']}/metrics").text)


def show_proof(before: EngineMetrics, after: EngineMetrics) -> None:
    moved, failed = after.transfer_bytes - before.transfer_bytes, after.failed_loads - before.failed_loads
    if not moved or failed:
        sys.exit(
            f"error: that answer's KV was not transferred ({moved:.0f} bytes, {failed:.0f} failed loads)"
        )
    seconds = after.transfer_seconds - before.transfer_seconds
    print("\n== The proof, from decode's own counters\n")
    print(f"Prompt tokens that decode did not compute: {after.external_tokens - before.external_tokens:.0f}")
    print(f"KV copied: {format_size(moved)} in {seconds * 1000:.1f} ms ({moved / seconds / 1e9:.1f} GB/s)")
    print(f"Failed loads: {failed:.0f}\n")


def main(model: str = "") -> None:
    up = ["up", "--topology", "two-socket.yaml", *(["--model", model] if model else []), "--detach"]
    print(f"\n== pdctl {shlex.join(up)}\n", flush=True)
    if code := subprocess.run([*PDCTL, *up]).returncode:
        sys.exit(code)
    try:
        status = json.loads(subprocess.check_output([*PDCTL, "status", "two-socket", "--json"]))
        key = os.environ.get("PDCTL_API_KEY")
        headers = {"Authorization": f"Bearer {key}"} if key else {}
        with httpx.Client(trust_env=False, timeout=900, headers=headers) as http:
            before = decode_metrics(http, status)
            stream_answer(http, status)
            time.sleep(0.5)
            show_proof(before, decode_metrics(http, status))
    finally:
        sys.stdout.flush()
        subprocess.run([*PDCTL, "down", "two-socket"])
    print("\n== Try next\n\n  . .venv/bin/activate")
    for command in (shlex.join(up), "status", "bench", "doctor", "down"):
        print(f"  pdctl {command}")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
