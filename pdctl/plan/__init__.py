"""Pure planning: a topology, a host, an engine and a model in, a Plan out."""
