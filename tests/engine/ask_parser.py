"""Runs in the engine's Python: reads argument lists as JSON, and prints what vLLM's parser makes of each."""

import json
import logging
import sys

from capabilities import make_parser

parser = make_parser()
logging.disable(logging.WARNING)
taken = []


def error(message):
    raise ValueError(message)


def values_of(action, words, original=parser._get_values):
    taken.extend(action.option_strings[:1])
    return original(action, words)


parser.error, parser._get_values = error, values_of
results = []
for argv in json.load(sys.stdin):
    taken.clear()
    try:
        # A word that no flag takes becomes the model's name, which is no better than a refusal.
        refusal = "stray word" if parser.parse_args(argv).model_tag is not None else None
    except Exception as raised:
        refusal = str(raised) or "refused"
    results.append({"refusal": refusal, "flag": taken[0].lstrip("-") if taken else None})
print("\n" + json.dumps(results))
