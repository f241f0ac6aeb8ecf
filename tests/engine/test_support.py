from dataclasses import replace

import pytest

from pdctl.engine.model_config import guess_model
from pdctl.engine.support import check_support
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
