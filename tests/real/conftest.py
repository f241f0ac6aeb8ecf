import pytest

from tests.real.pairs import AT_ONCE, Stage, answers_alone

TMPFS = {
    "engine": {"args": {"enable-auto-tool-choice": True, "tool-call-parser": "hermes"}},
    "prefill": {"args": {"max-num-batched-tokens": 2048}},  # less than the longest prompt
    "decode": {"kv_cache": "226MiB"},  # 40 blocks, few enough to force preemption
    "transfer": {"connector": "tmpfs", "lease_seconds": 45},
}


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(items):
    """One worker runs all real deployments: first the lone engine, then the shared pair, then the rest."""
    for item in items:
        if "stage" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("real"))
    yield

    def turn(item):
        uses = set(item.fixturenames)
        return ("stage" in uses, "tmpfs_pair" not in uses)

    items.sort(key=turn)


@pytest.fixture(scope="session")
def stage(tmp_path_factory, engine_python):
    stage = Stage(tmp_path_factory, engine_python)
    yield stage
    stage.clear()


@pytest.fixture(scope="session")
def lone_answers(stage):
    return answers_alone(stage, {}, AT_ONCE)


@pytest.fixture
def tmpfs_pair(stage, lone_answers):
    """Tests that count its transfers exactly must run before those whose failed loads set off a canary."""
    return stage.shared(TMPFS)
