"""Calls huggingface_hub, in pdctl's own interpreter: see hub_client.py."""

import glob
import json
import os
import signal
import sys
from pathlib import Path
from typing import Any
from urllib.parse import quote

from huggingface_hub import constants


def answer(**facts: Any) -> None:
    print("\npdctl-answer", json.dumps(facts), flush=True)


def cached(name: str, revision: str, *configs: str) -> None:
    """Not with try_to_load_from_cache, whose imports would add half a second to every plan."""
    folder = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}").absolute()
    ref = folder / "refs" / revision
    snapshot = folder / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)
    if any((snapshot / config).exists() for config in configs):
        answer(snapshot=str(snapshot))


def get(url: str) -> Any:
    from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status, http_backoff

    headers = build_hf_headers()
    response = get_session().get(url, headers=headers)
    if response.status_code == 429:
        answer(status=429)  # in case the time runs out while we wait
        response = http_backoff("GET", url, headers=headers, retry_on_status_codes=429)
    answer(status=response.status_code)
    hf_raise_for_status(response)
    return response


def describe(name: str, revision: str, *configs: str) -> None:
    """Not with model_info and hf_hub_download: one gives up on a 429, and the other writes to the cache."""
    from huggingface_hub import hf_hub_url

    info = get(
        f"{constants.ENDPOINT}/api/models/{name}/revision/{quote(revision, safe='')}?blobs=true"
    ).json()
    sizes = {str(file["rfilename"]): int(file.get("size") or 0) for file in info["siblings"]}
    answer(commit=str(info.get("sha") or ""))
    answer(sizes=sizes, parameters=int((info.get("safetensors") or {}).get("total", 0)))
    config = next(filter(sizes.__contains__, configs), None)
    answer(config=get(hf_hub_url(name, config, revision=revision)).content.hex() if config else "")


def download(name: str, revision: str, *files: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # the download threads would hold up Ctrl-C
    from huggingface_hub import snapshot_download

    snapshot_download(name, revision=revision, allow_patterns=list(map(glob.escape, files)))


if __name__ == "__main__":
    answer(cache=str(Path(constants.HF_HUB_CACHE).absolute()), endpoint=constants.ENDPOINT)
    try:
        {"cached": cached, "describe": describe, "download": download}[sys.argv[1]](*sys.argv[2:])
    except Exception as error:
        answer(error=type(error).__name__, reason=str(error).strip().partition("\n")[0])
        os._exit(1)
