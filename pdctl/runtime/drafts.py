"""A topology's model, with the drafts and other files that it names. Exports read them too, on any system."""

from dataclasses import replace

from pdctl.engine.hub import read_draft, read_model, read_version
from pdctl.engine.model import Model
from pdctl.plan.command.references import references_in, revision_in
from pdctl.topology.schema import Topology


def model_source(topology: Topology) -> tuple[str, dict[str, str], str | None, str]:
    """The name, variables, revision and load format. The planner refuses roles whose revisions differ."""
    settings = [topology.settings(role) for role in topology.roles]
    formats = (str(name) for own in settings if (name := own.get("load-format")))
    return topology.model, topology.engine.env, revision_in(settings[0]), next(formats, "auto")


def read_checkpoint(topology: Topology) -> Model:
    """For planning: what can't be had is guessed."""
    return with_drafts(read_model(*model_source(topology)), topology)


def with_drafts(model: Model, topology: Topology) -> Model:
    env = topology.engine.env
    named = dict.fromkeys(
        each for role in topology.roles for each in references_in(topology.settings(role), topology.model)
    )
    drafts = tuple(read_draft(each, env) for each in named if each.setting == "speculative-config")
    return replace(model, drafts=drafts, references={each: read_version(each, env) for each in named})
