from dataclasses import replace

from pdctl.engine.versions import assumed_engine
from pdctl.plan.platforms.cuda import CudaPlatform


def test_ninja_is_on_the_path_where_flashinfer_must_compile():
    def env(*packages):
        engine = replace(
            assumed_engine("cuda"), python="/v/bin/python", packages=dict.fromkeys(packages, "1")
        )
        return {default.name: default.value for default in CudaPlatform().env(engine, {"PATH": "/usr/bin"})}

    assert env("flashinfer-python", "ninja") == {"PATH": "/usr/bin:/v/bin"}
    assert env("flashinfer-python", "ninja", "flashinfer-cubin") == env() == {}
