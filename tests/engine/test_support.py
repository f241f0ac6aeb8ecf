from dataclasses import replace

import pytest

from pdctl.engine.model_config import guess_model
from pdctl.engine.support import check_support, missing_package_error
from pdctl.engine.versions import assumed_engine
from pdctl.errors import BadInputError
from tests.engine.stand_ins import write_files


@pytest.fixture
def engine(tmp_path):
    write_files(tmp_path, {"transformers/models/auto/modeling_auto.py": '("a", "Known"), ("t5", "T5")'})
    return replace(assumed_engine("cpu"), architectures=frozenset({"Llama"}), site_dirs=(str(tmp_path),))


def model(architecture, **more):
    return replace(guess_model("m"), architecture=architecture, assumed=False, **more)


def test_nothing_is_said_of_a_supported_model_or_an_unknown_engine(engine):
    assert check_support(model("Llama"), engine) is None
    assert check_support(model("Novel"), assumed_engine("cpu")) is None


@pytest.mark.parametrize("doubtful", [model("Known"), model("Novel", has_own_code=True)])
def test_a_fallback_gets_a_warning(engine, doubtful):
    assert "Transformers backend" in check_support(doubtful, engine)


@pytest.mark.parametrize("hopeless", [model("Novel"), model("T5", is_encoder_decoder=True)])
def test_a_model_with_no_implementation_is_refused(engine, hopeless):
    with pytest.raises(BadInputError, match=hopeless.architecture):
        check_support(hopeless, engine)


def test_a_pooling_head_on_a_supported_model_is_supported(engine):
    engine = replace(engine, architectures=frozenset({"Qwen3ForCausalLM"}))
    assert check_support(model("Qwen3ForSequenceClassification", is_pooling=True), engine) is None


def test_a_dropped_architecture_names_its_last_release_even_with_no_engine():
    jamba = model("JambaForCausalLM")
    assert check_support(jamba, assumed_engine("cpu", "0.34.0")) is None
    assert "after 0.34.0" in check_support(jamba, assumed_engine("cpu", "0.35.0"))


@pytest.mark.parametrize(
    ("code", "is_missing"),
    [
        ("import torchvision.transforms as T", True),
        ("from .helper import thing", True),
        ("from transformers.models.eye.images import resize", True),
        ("from transformers.models.eye import (\n    EyeConfig,\n    EyeProcessor,\n)", True),
        ("from transformers.models.eye import EyeConfig", False),
        ("def later():\n    import torchvision", False),
        ("from .own import itself", False),
    ],
)
def test_a_package_is_missing_if_the_models_code_always_imports_it(engine, tmp_path, code, is_missing):
    files = {
        "vllm/model_executor/models/own.py": code,
        "vllm/model_executor/models/helper.py": "from torchvision import transforms",
        "transformers/models/eye/images.py": "import torchvision",
        "transformers/models/eye/processing_eye.py": "if is_vision_available():\n    from .images import a",
    }
    write_files(tmp_path, files)
    engine = replace(engine, model_modules={"Llama": "vllm.model_executor.models.own"})
    error = missing_package_error(model("Llama"), engine)
    assert bool(error) == is_missing
    assert not error or "whl/cpu torchvision==0.28.0" in error.fix
    assert not missing_package_error(model("Llama"), replace(engine, packages={"torchvision": "0.28.0"}))


@pytest.mark.parametrize(
    ("architecture", "fix"),
    [("JAISLMHeadModel", "needs vLLM 0.23.0 or later"), ("XverseForCausalLM", "has vLLM 0.23.0")],
)
def test_only_a_release_that_pdctl_plans_for_is_advised(engine, architecture, fix):
    with pytest.raises(BadInputError) as refusal:
        check_support(model(architecture), engine)
    assert fix in refusal.value.fix
