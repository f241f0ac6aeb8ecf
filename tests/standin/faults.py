"""A test asks for a fault by making a file, such as `decode.hang`, in the folder STANDIN_FAULTS.

In the processes of one data-parallel rank, a name such as `decode_dp1.hang` works too.
"""

import os
from contextlib import contextmanager
from pathlib import Path


def fault(name):
    """The fault's file, if it is there."""
    folder, role = Path(os.environ["STANDIN_FAULTS"]), os.environ["STANDIN_ROLE"]
    owners = (role, role + os.environ.get("STANDIN_RANK", ""))
    return next((path for owner in owners if (path := folder / f"{owner}.{name}").exists()), None)


@contextmanager
def held_step(folder, role):
    """The role's next step computes until the block ends. Gives a function that says whether it has begun."""
    (file := folder / f"{role}.long-step").touch()
    try:
        yield file.read_text
    finally:
        file.unlink()


def on_import():
    """Runs the code in the file `import`, and counts the imports in `imports`."""
    folder = Path(os.environ["STANDIN_FAULTS"])
    with (folder / "imports").open("a") as file:
        file.write(".")
    if (folder / "import").exists():
        exec((folder / "import").read_text())
