"""The KV connectors, and the choice between them."""
