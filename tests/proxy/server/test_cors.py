import asyncio
import json
import os
import shutil

import pytest
from aiohttp import web

from pdctl.proxy.origins import parse_origins
from tests.proxy.mock_engine import MockEngine
from tests.proxy.process import proxy_process
from tests.proxy.rig import BODIES, CHAT, expected_text, rig, until

APP = "https://app.example.com"
ALLOW = "access-control-allow-origin"
PREFLIGHT = {"access-control-request-method": "POST", "access-control-request-headers": "authorization,x-a"}


def test_origins_take_the_form_that_browsers_send():
    texts = ["HTTPS://App.Example.com:443/", "http://localhost:3000, http://[::1]:80", '["*", "app://x"]']
    assert parse_origins(texts) == (APP, "http://localhost:3000", "http://[::1]", "*", "app://x")


@pytest.mark.parametrize(
    "text", ["", "example.com", f"{APP}/chat", "https://*.example.com", f"{APP}\r\nx: y"]
)
def test_what_no_browser_would_send_is_refused(text):
    with pytest.raises(ValueError, match="not an origin"):
        parse_origins([text])


async def test_it_is_off_by_default():
    async with rig() as proxy:
        preflight = await proxy.client.options(CHAT, headers={"origin": APP, **PREFLIGHT})
        assert preflight.status == 405
        assert (
            ALLOW not in preflight.headers
            and ALLOW not in (await proxy.post(headers={"origin": APP})).headers
        )


@pytest.mark.parametrize("allowed", [APP, "*"])
async def test_a_preflight_needs_no_key_and_every_answer_can_be_read(allowed):
    async with rig(api_key="key", allowed_origins=(allowed,)) as proxy:
        preflight = await proxy.client.options(CHAT, headers={"origin": APP, **PREFLIGHT})
        assert preflight.headers["access-control-allow-headers"] == "authorization,x-a"
        replies = [
            preflight,
            await proxy.post(CHAT, {"origin": APP, "x-api-key": "key"}, stream=True),
            await proxy.post(CHAT, {"origin": APP}),
            await proxy.client.get("/health", headers={"origin": APP}),
        ]
        assert [(each.status, each.headers[ALLOW]) for each in replies] == [
            (status, allowed) for status in (200, 200, 401, 200)
        ]


async def test_another_origin_is_granted_nothing():
    async with rig(allowed_origins=(APP,)) as proxy:
        headers = {"origin": f"{APP}.example.org"}
        preflight, reply = (
            await proxy.client.options(CHAT, headers=headers | PREFLIGHT),
            await proxy.post(CHAT, headers),
        )
        assert preflight.status == 403
        assert (
            ALLOW not in preflight.headers
            and ALLOW not in reply.headers
            and reply.headers["vary"] == "origin"
        )


@pytest.mark.parametrize("allowed", [None, (APP,), ("*",)])
@pytest.mark.parametrize("origin", [None, APP, "https://other.example", "null"])
async def test_a_post_without_a_preflight_runs_only_for_an_allowed_origin(allowed, origin):
    is_served = origin is None or allowed == ("*",) or allowed == (origin,)
    async with rig(allowed_origins=allowed) as proxy:
        headers = {"content-type": "text/plain", **({"origin": origin} if origin else {})}
        reply = await proxy.post(CHAT, headers)
        assert (reply.status, len(proxy["prefill-0"].bodies)) == ((200, 1) if is_served else (403, 0))


PAGE = """<!doctype html><script type="module">
const report = (what) => fetch("/report", {method: "POST", body: JSON.stringify(what)});
const chat = (key) => fetch(URL_OF_CHAT, {
  method: "POST",
  headers: {"Authorization": `Bearer ${key}`, "Content-Type": "application/json"},
  body: JSON.stringify(BODY),
});
try {
  const reply = await chat("key");
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let events = "";
  for (let piece; !(piece = await reader.read()).done; events += piece.value) {
    if (!events) await report("begun");
  }
  const chunks = events.match(/^data: {.*/gm).map((line) => JSON.parse(line.slice(6)));
  const text = chunks.map((chunk) => chunk.choices[0].delta.content).join("");
  await report({text, id: reply.headers.has("x-request-id"), wrong_key: (await chat("no")).status});
} catch (error) {
  await report(error.name);
}
</script>"""


@pytest.mark.long
@pytest.mark.parametrize("is_allowed", [True, False])
async def test_a_page_in_chromium_streams_a_chat_across_origins(tmp_path, is_allowed):
    chromium = shutil.which("chromium")
    assert chromium, "this test needs Debian's chromium"
    engine, reports = await MockEngine("unified-0", set()).start(), []
    engine.pause_after = 3

    async def serve_page(request):
        if request.path == "/report":
            reports.append(await request.json())
            engine.pause_after = None  # so the page has had the first tokens before the last were made
        body = json.dumps(BODIES[CHAT] | {"stream": True})
        page = PAGE.replace("URL_OF_CHAT", json.dumps(proxy.url + CHAT)).replace("BODY", body)
        return web.Response(text=page, content_type="text/html")

    site = web.ServerRunner(web.Server(serve_page))
    await site.setup()
    await web.TCPSite(site, "127.0.0.1", 0).start()
    origin = f"http://localhost:{site.addresses[0][1]}"
    (tmp_path / "key").write_text("key")
    flags = ["--api-key-file", tmp_path / "key", "--allowed-origins", origin if is_allowed else APP]
    async with proxy_process("--unified", engine.url, *flags) as proxy:
        browser = await asyncio.create_subprocess_exec(
            *(
                chromium,
                "--headless",
                "--disable-gpu",
                "--disable-quic",
                "--no-first-run",
                "--no-proxy-server",
            ),
            *("--disable-background-networking", "--disable-component-update", "--disable-sync"),
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost, EXCLUDE 127.0.0.1",
            *["--no-sandbox"] * (os.geteuid() == 0),
            *(f"--user-data-dir={tmp_path / 'profile'}", origin),
            stderr=asyncio.subprocess.DEVNULL,
        )
        try:
            await until(lambda: reports and reports[-1] != "begun", seconds=100)
        finally:
            browser.terminate()
            await asyncio.gather(browser.wait(), site.cleanup(), engine.kill())
    if is_allowed:
        assert reports == ["begun", {"text": expected_text(CHAT), "id": True, "wrong_key": 401}]
    else:
        assert (reports, engine.bodies) == (["TypeError"], [])
