import pytest

from pdctl.doctor.api import diagnose_log
from pdctl.doctor.bug_report import anonymise, bug_report
from pdctl.doctor.facts import Facts


@pytest.mark.parametrize(
    ("text", "private"),
    [
        ("/home/ada/venv/x.py", "ada"),
        ("C:\\Users\\ada\\venv", "ada"),
        ("ada@build-7:~$ vllm", "build-7"),
        ("peer 10.1.2.3:5600 is gone.", "10.1.2.3"),
        ("peer [2001:db8::17]:5600", "2001:db8"),
        ("ether 0a:1b:2c:3d:4e:5f", "0a:1b"),
        ("tcp://prefill.corp.example:5600", "corp"),
        ("https://acme-github.com/a", "acme"),
        ("VLLM_NIXL_SIDE_CHANNEL_HOST=node-12", "node-12"),
        ("[1746690477.974497] [node-12:611  :0] ucp_context.c", "node-12"),
        ("--api-key hunter2", "hunter2"),
    ],
)
def test_what_is_private_is_masked(text, private):
    assert private not in anonymise(text)


def test_our_own_user_name_is_masked_anywhere(monkeypatch):
    monkeypatch.setenv("LOGNAME", "grace")
    assert anonymise("/scratch/grace/torchinductor_grace") == "/scratch/USER/torchinductor_USER"


@pytest.mark.parametrize(
    "text", ["127.0.0.1:8000", "cublas==12.1.3.1", "10:00:09", "_C::add", "https://github.com/a"]
)
def test_what_helps_is_kept(text):
    assert anonymise(text) == text


def test_pasted_text_cannot_leave_its_fence():
    report = bug_report(
        diagnose_log("KeyError: ```` <img src=x> at 10.1.2.3"), Facts(env={"VLLM_API_KEY": "k3y"})
    )
    assert report.count("`````") == 2
    assert "10.1.2.3" not in report
    assert "VLLM_API_KEY=***" in report


def test_a_host_in_a_printed_dictionary_is_masked():
    assert anonymise("{'remote_host': 'gpu7.corp.example'}") == "{'remote_host': 'HOST'}"
