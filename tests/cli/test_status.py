from pdctl.cli.deployment_view import show_summary
from pdctl.runtime.status import InstanceStatus, Status, TransferStatus


def team(state):
    engines = [
        InstanceStatus(f"{role}-{index}", role, "", [index], [0], [], "ready", checkpoint="m@1")
        for role in ("prefill", "decode")
        for index in range(16)
    ]
    return Status("team", state, "http://127.0.0.1:8000", "m", TransferStatus("tmpfs", True), engines)


def test_a_well_deployment_takes_four_lines_however_large(capsys):
    show_summary(team("ready"))
    assert capsys.readouterr().out.splitlines() == [
        "team is ready at http://127.0.0.1:8000",
        "Model: m, on 16 prefill + 16 decode",
        "KV transfer: tmpfs, verified, 0 failed, 0 fallbacks",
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
