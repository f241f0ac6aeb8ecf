"""How keys share a deployment that one of them floods."""
