"""Real coding agents, with the settings in examples/agents. Each gets an empty home and an empty project."""

import os
import socket
import subprocess
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples/agents"
# For each program: its settings, their place in its home, a turn's arguments, and those that continue.
AGENTS = {
    "claude": ("claude-settings.json", ".claude/settings.json", ["--print"], ["--continue"]),
    "codex": ("codex.toml", ".codex/config.toml", ["exec", "--skip-git-repo-check"], ["resume", "--last"]),
    "opencode": ("opencode.json", ".config/opencode/opencode.json", ["run"], ["--continue"]),
    "aider": ("aider.yml", ".aider.conf.yml", ["--no-git", "--restore-chat-history"], []),
}
_OFFLINE = {
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
}


class Agent:
    def __init__(self, name, folder, url, key):
        assert [each for _, each in socket.if_nameindex()] == ["lo"], "run this with `make test-agents`"
        settings, place, self._arguments, self._continuation = AGENTS[name]
        self.name, self.project, self._turns = name, folder / "project", 0
        self.project.mkdir(parents=True)
        self.settings = folder / "home" / place
        self.settings.parent.mkdir(parents=True, exist_ok=True)
        self.settings.write_text((EXAMPLE / settings).read_text().replace("http://127.0.0.1:8000", url))
        variable = "ANTHROPIC_AUTH_TOKEN" if name == "claude" else "OPENAI_API_KEY"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder / "home"), variable: key, **_OFFLINE}

    def ask(self, text, seconds=120):
        """One turn of its one conversation."""
        argv = [self.name, *self._arguments, *(self._continuation if self._turns else ())]
        argv += ["--message", text] if self.name == "aider" else [text]
        self._turns += 1
        return subprocess.run(
            argv,
            cwd=self.project,
            env=self.env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=seconds,
        )
