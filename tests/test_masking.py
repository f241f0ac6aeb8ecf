import json

import pytest

from pdctl.masking import mask_argv, mask_env, mask_text


@pytest.mark.parametrize(
    "name",
    [
        "HF_TOKEN",
        "VLLM_API_KEY",
        "AWS_SECRET_ACCESS_KEY",
        "PGPASSWORD",
        "apiKey",
        "DB_PASS",
        "HFTOKEN",
        "HF_TOKEN_READ",
    ],
)
def test_secret_variables_are_masked(name):
    assert mask_env({name: "hunter2"}) == {name: "***"}


def test_other_variables_stay():
    env = {
        "TOKENIZERS_PARALLELISM": "0",
        "MAX_TOKENS": "9",
        "HF_TOKEN_PATH": "/t",
        "HF_TOKEN": "",
        "A": "b=c",
    }
    assert mask_env(env) == env


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1"),
        ("VLLM_FP8_PER_TOKEN", "on"),
        ("EOS_TOKEN", "stop"),
        ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/keys/account.json"),
        ("MODEL", "acme/sk-llama-3-8b-instruct-v2"),
    ],
)
def test_a_name_that_only_looks_secret_keeps_its_value(name, value):
    assert mask_env({name: value}) == {name: value}


@pytest.mark.parametrize(
    "argv",
    [
        ["--chat-template", "{% set token='x' %}{{ a | sort(key='b') }} Bearer of news, password: none"],
        ["--chat-template=-{% set api_key='x' %}"],
        ["--default-chat-template-kwargs", '{"eos_token":"</s>","bos_token":"go","tool_token":"<|tool|>"}'],
        ["--hf-overrides", '{"boi_token":"[IMG]","image_token":151655}'],
        ["--hf-overrides", '{"boi_token":"img","eoi_token":256000,"cache_key":"a"}'],
        ["--tokenizer.pad_token", "none"],
    ],
)
def test_a_tokenizers_tokens_and_templates_are_no_secrets(argv):
    assert mask_argv(argv) == argv


def test_a_real_secret_is_masked_even_among_them():
    argv = ["--chat-template", "hf_" + "a" * 30, "--hf-overrides", '{"eos_token":"a","use_auth_token":"b"}']
    assert mask_argv(argv)[1::2] == ["***", '{"eos_token":"a","use_auth_token":"***"}']
    assert mask_env({"API_KEY": "1", "GITHUB_TOKEN": "x"}) == {"API_KEY": "***", "GITHUB_TOKEN": "***"}


def test_a_login_in_a_url_is_masked_under_any_name():
    assert mask_env({"HTTPS_PROXY": "http://me:p@ss@proxy:80/a"}) == {"HTTPS_PROXY": "http://***@proxy:80/a"}


def test_argv():
    argv = [
        "vllm",
        "--api-key",
        "a",
        "b",
        "--max-num-batched-tokens",
        "9",
        "--hf-token=c d",
        "--tokenizer",
        "t",
    ]
    assert mask_argv(argv) == [*argv[:2], "***", "***", *argv[4:6], "--hf-token=***", *argv[7:]]


def test_json_stays_json():
    config = {"password": 'a"b c', "api_key": ["x", "y"], "auth_token": 1234, "token": "t", "port": 1}
    [masked] = mask_argv([json.dumps(config)])
    assert json.loads(masked) == {**dict.fromkeys(config, "***"), "api_key": ["***"], "port": 1}


@pytest.mark.parametrize(
    "text",
    [
        "export HF_TOKEN=hunter2 && run",
        "HF_TOKEN: hunter2",
        "env 'VLLM_API_KEY=hunter2' vllm",
        "vllm serve --api-key hunter2 --port 1",
        "args: {'api_key': ['hunter2']}",
        "Authorization: Bearer hunter2",
        "https://host/x?token=hunter2&a=1",
        pytest.param(f"https://me:{'x' * 2000}hunter2@host/simple", id="a long login"),
        "https://me:it's#hunter2?@host/simple",
        "401 for hf_hunter2hunter2hunter2",
        r'"{\"password\": \"hunter2\"}"',
    ],
)
def test_secrets_in_text(text):
    masked = mask_text(text)
    assert "hunter2" not in masked
    assert masked.startswith(text[:3])
    assert mask_text(masked) == masked


@pytest.mark.parametrize(
    "text",
    [
        "Unexpected token: x",
        "max_tokens=5 hf_token=None",
        "export HF_TOKEN=$HF_TOKEN",
        "--api-key-file /run/key",
        "tiktoken==0.14.0",
        "pip install git+https://example.org/a@v1",
    ],
)
def test_ordinary_text_stays(text):
    assert mask_text(text) == text
