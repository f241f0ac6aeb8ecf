import asyncio
import signal
import ssl
from contextlib import AsyncExitStack

import openai
import pytest

from pdctl.errors import BadInputError
from pdctl.proxy.credentials import Credentials, read_credentials
from pdctl.proxy.settings import Settings, read_api_key, read_keys
from tests.proxy.mock_engine import MODEL, MockEngine
from tests.proxy.process import make_certificate, proxy_process
from tests.proxy.rig import BODIES, CHAT, expected_text, rig, until

ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"]


def read(certificate, key=None):
    return read_credentials(Settings(tls_cert_file=str(certificate), tls_key_file=key and str(key)))


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    keys, (certificate, key) = tmp_path / "keys", make_certificate(tmp_path)
    clean = read(certificate, key)
    keys.write_text("sk-1\tRenée's laptop \n\n sk-2\nsk-3\tci")
    for file in (keys, certificate, key):
        file.write_text(file.read_text(), encoding, newline=newline)
    assert read_keys(keys) == {"sk-1": "Renée's laptop", "sk-2": "", "sk-3": "ci"}
    assert read_api_key(keys) == "sk-1"
    assert read(certificate, key) == clean


def test_one_file_may_hold_the_certificate_and_its_key(tmp_path):
    certificate, key = make_certificate(tmp_path)
    (tmp_path / "both").write_text(key.read_text() + certificate.read_text())
    assert read(tmp_path / "both") == read(certificate, key)
    assert "BEGIN" not in repr(read(certificate, key))


def test_an_unusable_certificate_names_the_cause(tmp_path):
    certificate, key = make_certificate(tmp_path)
    (tmp_path / "der").write_bytes(ssl.PEM_cert_to_DER_cert(certificate.read_text()))
    (tmp_path / "cut").write_text(certificate.read_text().replace("\nMI", "\n", 1))
    for files, cause in (
        ((certificate,), "no private key"),
        ((key, certificate), "no certificate"),
        ((tmp_path / "der", key), "PEM form"),
        ((tmp_path / "cut", key), "cannot be used"),
        ((tmp_path / "absent", key), "cannot read"),
        ((certificate, make_certificate(tmp_path, "other")[1]), "does not belong"),
        (make_certificate(tmp_path, "locked", "-passout", "pass:word"), "passphrase"),
    ):
        with pytest.raises(BadInputError, match=cause):
            read(*files)


async def test_the_log_names_a_key_and_the_metrics_do_not():
    async with rig() as proxy:
        proxy.context.use(Credentials({"k1": "alice", "k2": "", "k3": "ci status=500"}))
        for headers in ({"authorization": "Bearer k1"}, {"x-api-key": "k2"}, {"authorization": "bearer k3"}):
            assert (await proxy.post(headers=headers)).status == 200
        assert (await proxy.post(headers={"authorization": "Bearer alice"})).status == 401
        assert [line.partition(" client=")[2] for line in proxy.log] == ["alice", "#2", '"ci status=500"', ""]
        assert "alice" not in (await proxy.get("/metrics"))[1]


async def test_the_list_of_models_is_read_with_the_proxys_key():
    async with rig(0, 0, 1, api_key="shared", engines={"unified-0": {"api_key": "shared"}}) as proxy:
        assert list(proxy.context.upstreams.cards) == [MODEL]


@pytest.mark.parametrize("is_in_environment", [False, True])
async def test_engines_get_their_own_key_in_place_of_a_clients(monkeypatch, is_in_environment):
    monkeypatch.setenv("PDCTL_ENGINE_KEY", "private" if is_in_environment else "")
    async with rig(engines={name: {"api_key": "private"} for name in ("prefill-0", "decode-0")}) as proxy:
        proxy.context.use(Credentials({"client": ""}, engine_key="" if is_in_environment else "private"))
        assert (await proxy.post(headers={"x-api-key": "client"})).status == 200
        assert "client" not in str([dict(engine.headers[0]) for engine in proxy.engines.values()])
        assert (await proxy.post(headers={"authorization": "Bearer private"})).status == 401


@pytest.mark.slow
async def test_the_openai_client_works_over_tls_while_a_key_and_the_certificate_are_rotated(tmp_path):
    (certificate, key), renewed = make_certificate(tmp_path), make_certificate(tmp_path, "renewed")
    trust = ssl.create_default_context(cadata=certificate.read_text() + renewed[0].read_text())
    (keys := tmp_path / "keys").write_text("sk-steady\talice\nsk-old\tbob\n")
    engine = await MockEngine("unified-0", set()).start()
    flags = ["--api-key-file", keys, "--tls-cert-file", certificate, "--tls-key-file", key]
    async with AsyncExitStack() as stack:
        stack.push_async_callback(engine.kill)
        proxy = await stack.enter_async_context(proxy_process("--unified", engine.url, *flags))
        http = await stack.enter_async_context(openai.DefaultAsyncHttpxClient(verify=trust, trust_env=False))
        client = openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key="-", http_client=http, max_retries=0)
        answered = []

        async def chat(api_key):
            completions = client.with_options(api_key=api_key).chat.completions
            stream = await completions.create(model=MODEL, stream=True, **BODIES[CHAT])
            assert "".join([chunk.choices[0].delta.content async for chunk in stream]) == expected_text(CHAT)
            answered.append(api_key)

        async def rotate(sign):
            lines, answers = len(proxy.log), len(answered)
            proxy.send_signal(signal.SIGHUP)
            await until(lambda: sign in "".join(proxy.log[lines:]))
            await until(lambda: len(answered) > answers + 8 or load.done())

        async def served_name():
            writer = (await asyncio.open_connection("127.0.0.1", proxy.port, ssl=trust))[1]
            subject = writer.get_extra_info("peercert")["subject"]
            writer.close()
            return subject[0][0][1]

        async def keep_chatting():
            while not is_over:
                await chat("sk-steady")

        engine.go.clear()
        held = asyncio.create_task(chat("sk-old"))
        await until(lambda: engine.running)
        release, engine.go, is_over = engine.go, asyncio.Event(), False
        engine.go.set()
        load = asyncio.gather(*(keep_chatting() for _ in range(4)))
        assert await served_name() == "tls"

        keys.write_text("sk-steady\talice\nsk-new\tbob\n")
        renewed[0].replace(certificate)
        await rotate("stay as they were: the TLS key does not belong")
        await chat("sk-old")
        renewed[1].replace(key)
        await rotate("reloaded")
        await chat("sk-new")
        with pytest.raises(openai.AuthenticationError):
            await chat("sk-old")
        assert await served_name() == "renewed"

        is_over = True
        release.set()
        await asyncio.gather(held, load)
        with pytest.raises(openai.APIStatusError, match="413"):  # refused before it is read to its end
            await client.with_options(api_key="sk-new").completions.create(model=MODEL, prompt="a" * 2**25)
        proxy.terminate()
        assert await proxy.wait() == 0
    assert "client=bob" in "".join(proxy.log) and "steady" not in "".join(proxy.log)
