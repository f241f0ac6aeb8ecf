"""Runs in the engine's Python: reads argument lists as JSON, and prints what vLLM makes of each."""

import json
import sys

from vllm.entrypoints.launchers.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser

parser = make_arg_parser(FlexibleArgumentParser())
results = []
for argv in json.load(sys.stdin):
    try:
        args = parser.parse_args(argv)
    except SystemExit:
        results.append(None)
        continue
    validate_parsed_serve_args(args)
    transfer = args.kv_transfer_config
    results.append(
        [args.port, args.tensor_parallel_size, args.kv_cache_memory_bytes, transfer and transfer.kv_role]
    )
print(json.dumps(results))
