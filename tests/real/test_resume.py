"""A stream that loses its engine ends as it would have on that engine."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.real.tiny import make_tiny_model

pytestmark = [pytest.mark.engine, pytest.mark.long]

DEFAULTS = {"max_new_tokens": 600, "repetition_penalty": 1.5, "eos_token_id": None}


def test_a_resumed_chat_keeps_its_penalty_and_the_models_default_length(stage, engine_python, tmp_path):
    model = make_tiny_model(engine_python, tmp_path)
    Path(model, "generation_config.json").write_text(json.dumps(DEFAULTS))
    pair = stage.fresh({"model": model}).up()
    body = {"model": model, "messages": [{"role": "user", "content": "Go on."}], "temperature": 0}
    body |= {"repetition_penalty": 1.0, "ignore_eos": True, "stream": True}
    body["stream_options"] = {"include_usage": True}

    def chat(url, victim=None):
        events = []
        with pair.http.stream("POST", f"{url}/v1/chat/completions", json=body) as reply:
            for line in reply.iter_lines():
                events += [json.loads(line[5:])] if line.startswith("data: {") else []
                if victim and len(events) > 10:
                    victim = os.kill(victim, signal.SIGKILL)
        text = "".join(each["delta"].get("content") or "" for event in events for each in event["choices"])
        return text, events[-1]["usage"]["completion_tokens"]

    expected = chat(pair.engine_url("prefill-0"))
    assert expected[1] == DEFAULTS["max_new_tokens"]
    assert chat(pair.url, pair.process("decode-0", "Worker").pid) == expected
    assert "pdctl_resumes_total 1" in pair.http.get(f"{pair.url}/metrics").text
