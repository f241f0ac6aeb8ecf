import pytest

KEY = "sk-of-alice"


@pytest.mark.slow
def test_limits_hold_from_the_start_and_a_reload_changes_them(deploy, tmp_path):
    (tmp_path / "keys.txt").write_text(f"{KEY}\talice\n")
    clients = {"alice": {"requests_per_minute": 1}, "alise": {"weight": 2}}
    deployment = deploy({"proxy": {"api_key_file": str(tmp_path / "keys.txt"), "clients": clients}}).up()
    assert "Did you mean 'alice'?" in " ".join(deployment.up_output.split())

    def ask():
        body = {"model": deployment.model, "prompt": "Hello", "max_tokens": 1}
        return deployment.http.post(f"{deployment.url}/v1/completions", json=body, headers={"x-api-key": KEY})

    assert ask().headers["x-ratelimit-remaining-requests"] == "0"
    deployment.change({"proxy": {"clients": {"alice": {"requests_per_minute": 600}}}})
    reloaded = deployment.pdctl("reload", deployment.name)
    assert "Did you mean 'alice'?" in " ".join((reloaded.stdout + reloaded.stderr).split())
    assert ask().headers["x-ratelimit-limit-requests"] == "600"
