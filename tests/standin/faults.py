"""A test asks for a fault by making a file, such as `decode.hang`, in the folder STANDIN_FAULTS."""

import os
from pathlib import Path


def fault(name):
    """The fault's file, if it is there."""
    path = Path(os.environ["STANDIN_FAULTS"], f"{os.environ['STANDIN_ROLE']}.{name}")
    return path if path.exists() else None
