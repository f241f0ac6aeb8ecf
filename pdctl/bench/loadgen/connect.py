"""Finding out what a server is called, and which kind of request it takes."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import httpx

from pdctl.bench.loadgen.generator import Sending, try_out
from pdctl.bench.loadgen.request import BenchRequest
from pdctl.bench.loadgen.server import CHAT, COMPLETIONS, BenchServer
from pdctl.errors import BadInputError, PdctlError
from pdctl.runtime.status import Status

PROBE = BenchRequest(input_len=32, output_len=2)
KEY_FIX = "give the key with --api-key-file, or in PDCTL_API_KEY (OPENAI_API_KEY with --url)"
_HEADER = re.compile(r"([\w!#$%&'*+.^`|~-]+)\s*[=:]\s*([ -~]*)", re.ASCII)


def make_headers(api_key: str | None, pairs: Sequence[str] = ()) -> dict[str, str]:
    headers = {}
    for pair in [f"Authorization=Bearer {api_key}", *pairs] if api_key else pairs:
        if not (match := _HEADER.fullmatch(pair.strip())):
            raise BadInputError(
                "a header or the API key is not one line of printable ASCII", "write --header NAME=VALUE"
            )
        headers[match[1].title()] = match[2]
    return headers


def split_url(text: str) -> tuple[str, str | None]:
    """The base of a URL as people paste it, and the endpoint if it names one."""
    fix = "write it like http://127.0.0.1:8000"
    try:
        url = httpx.URL(text.strip() if "://" in text else f"http://{text.strip()}")
    except (httpx.InvalidURL, UnicodeError) as error:
        raise BadInputError(f"--url is not a URL: {error}", fix) from None
    if url.userinfo or url.query:
        raise BadInputError("--url can't hold a password or a query", "use --api-key-file or --header")
    if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
        raise BadInputError(f"{text!r} is not an HTTP URL", fix)
    base = str(url.copy_with(fragment=None)).rstrip("/")
    for endpoint in (COMPLETIONS, CHAT):
        if base.endswith(endpoint):
            return base.removesuffix(endpoint), endpoint
    return base.removesuffix("/v1"), None


def _list_models(server: BenchServer) -> list[dict[str, Any]]:
    url = server.url
    try:
        with server.http_client(timeout=10) as client:
            reply = client.get(f"{url}/v1/models", headers=server.headers)
    except httpx.HTTPError as error:
        raise PdctlError(f"no answer from {url}: {error}", "start the server, or correct the URL") from None
    if reply.status_code in (401, 403):
        raise PdctlError(f"{url} refused the request with HTTP {reply.status_code}", KEY_FIX)
    try:
        return [entry for entry in reply.json()["data"] if isinstance(entry["id"], str)]
    except (ValueError, LookupError, TypeError):
        return []


def _dialects(server: BenchServer, endpoint: str | None) -> Iterator[BenchServer]:
    """From the most exact to the most widely accepted."""
    for path in [endpoint] if endpoint else [COMPLETIONS, CHAT]:
        at_path = replace(server, endpoint=path)
        for token_ids in [False] if at_path.is_chat else [True, False]:
            for vllm_fields in (True, False):
                yield replace(at_path, takes_token_ids=token_ids, takes_vllm_fields=vllm_fields)


def connect(
    url: str,
    model: str | None = None,
    headers: Mapping[str, str] | None = None,
    endpoint: str | None = None,
    timeout: float = 600,
    deployment: Status | None = None,
) -> BenchServer:
    """Any OpenAI-style server. It needs no tokenizer here, and no chat template there."""
    base, named_endpoint = split_url(url)
    if endpoint and not endpoint.startswith("/"):
        raise BadInputError(f"--endpoint {endpoint!r} is not a path", f"write it like {COMPLETIONS}")
    server = BenchServer(base, "", headers=headers or {}, deployment=deployment)
    models = _list_models(server)
    if not model and not models:
        raise BadInputError(f"{base} does not list its models", "name one with --model")
    model = model or models[0]["id"]
    limit = next((entry.get("max_model_len") for entry in models if entry["id"] == model), None)
    server = replace(server, model=model, max_model_len=limit if type(limit) is int else None)

    refusals = []
    for dialect in _dialects(server, endpoint or named_endpoint):
        (outcome,) = try_out(dialect, [PROBE], Sending(timeout=timeout))
        if outcome.http_status in (401, 403):
            raise PdctlError(f"{base} refused the request: {outcome.error}", KEY_FIX)
        if outcome.http_status not in (400, 404, 405, 422):
            # Any other failure is the server's to show in the run, where it is counted.
            added = 0 if dialect.takes_token_ids else outcome.input_len - PROBE.input_len
            return replace(dialect, added_tokens=added)
        refusals.append(outcome.error)
    served = ", ".join(entry["id"] for entry in models[:5]) or "nothing that it lists"
    raise PdctlError(
        f"{base} refused a test request for {model!r}: {refusals[0]}",
        f"check --model and --endpoint; it serves {served}",
    )


def server_of(status: Status, headers: Mapping[str, str] | None = None) -> BenchServer:
    """A pdctl deployment, which is vLLM and needs no probing."""
    if status.state not in ("ready", "degraded"):
        raise PdctlError(f"{status.name} is {status.state}", "wait until `pdctl status` says ready")
    limit = status.max_model_len or None
    server = BenchServer(
        status.url, status.model, headers=headers or {}, max_model_len=limit, deployment=status
    )
    _list_models(server)  # which fails early on a wrong key
    return server
