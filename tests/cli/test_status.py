import subprocess

import pytest

from pdctl.cli.deployment_view import show_ready, show_summary
from pdctl.runtime.status import InstanceStatus, PromptTokens, Status, TransferStatus


def team(state):
    engines = [
        InstanceStatus(f"{role}-{index}", role, "", [index], [0], [], "ready", checkpoint="m@1")
        for role in ("prefill", "decode")
        for index in range(16)
    ]
    return Status("team", state, "http://127.0.0.1:8000", "m", TransferStatus("tmpfs", True), engines)


def test_a_well_deployment_takes_five_lines_however_large(capsys):
    status = team("ready")
    status.prompt_tokens = PromptTokens(5, 3, 2)
    show_summary(status)
    assert capsys.readouterr().out.splitlines() == [
        "team is ready at http://127.0.0.1:8000",
        "Model: m, on 16 prefill + 16 decode",
        "KV transfer: tmpfs, verified, 0 failed, 0 fallbacks",
        "Prompt tokens: 50% cached, 30% loaded, 20% computed",
        "More: `pdctl top team`, or `pdctl status team --verbose`.",
    ]


def test_an_unwell_one_says_why_and_what_to_do(capsys):
    status = team("degraded")
    vars(status.instances[-1]).update(state="failed", last_error="out of memory", fix="Lower kv_cache.")
    status.instances[0].checkpoint = "m@2"
    show_summary(status)
    shown = capsys.readouterr().out
    for part in ("15 of 16 decode", "decode-15: failed", "out of memory", "fix: Lower", "m@2 on prefill-0\n"):
        assert part in shown
    assert "`pdctl restart decode-15 --name team`" in shown


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", None])
@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("# The team\r\n\r\n  #sk-old\tbob\r\nsk-1\talice\r\nsk-2\r\n", "sk-1"),
        ("sk-1 # laptop\n", "sk-1"),
        ("a lone#key\r\n", "a lone#key"),
    ],
)
def test_the_command_to_try_sends_the_first_key(tmp_path, monkeypatch, capsys, text, key, encoding):
    monkeypatch.setenv("PDCTL_API_KEY", "other" if encoding else text.replace("\r", ""))
    (file := tmp_path / "it's keys").write_bytes(text.encode(encoding or "utf-8"))
    show_ready(team("ready"), encoding and str(file))
    command = capsys.readouterr().out.splitlines()[-1].replace("curl", r"printf '%s\n'", 1)
    assert key not in command
    assert f"Authorization: Bearer {key}".encode() in subprocess.check_output(["sh", "-c", command]).split(
        b"\n"
    )
