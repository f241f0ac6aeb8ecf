"""Fetches a model's files into the cache. Runs in pdctl's own interpreter: see hub_client.py."""

import glob
import json
import os
import signal
import sys


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the download threads would hold up Ctrl-C
    from huggingface_hub import snapshot_download

    job = json.load(sys.stdin)
    try:
        for batch in job["batches"]:
            patterns = [glob.escape(file) for file in batch]
            snapshot_download(
                job["name"], revision=job["revision"], cache_dir=job["cache"], allow_patterns=patterns
            )
    except Exception as error:
        print(str(error).strip().partition("\n")[0] or type(error).__name__, flush=True)
        os._exit(1)


if __name__ == "__main__":
    main()
