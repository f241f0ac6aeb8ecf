"""A topology's draft models. The exports read them too, so this needs nothing of Linux."""

from dataclasses import replace

from pdctl.engine.hub import read_drafts
from pdctl.engine.model import Model
from pdctl.plan.inputs.speculation import draft_names
from pdctl.topology.schema import Topology


def with_drafts(model: Model, topology: Topology) -> Model:
    return replace(model, drafts=read_drafts(draft_names(topology), topology.engine.env))
