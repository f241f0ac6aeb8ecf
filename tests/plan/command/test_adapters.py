import pytest

from tests.plan.builders import engine, machine, plan


@pytest.mark.parametrize(
    ("version", "args", "is_warned"),
    [
        ("0.32.0", {}, True),
        ("0.32.0", {"max-loras": 2, "lora-modules": ["a=/a", "b=/b"]}, True),
        ("0.32.0", {"max-loras": 2, "lora-modules": ["a=/a"]}, False),
        ("0.33.0", {}, False),
    ],
)
def test_a_release_that_leaks_an_adapter_on_cpus_is_warned_of(version, args, is_warned):
    made = plan(machine(), using=engine(version=version), engine={"args": {"enable-lora": True, **args}})
    assert any("last slot" in warning for warning in made.warnings) == is_warned
