"""One request's way through the engines."""
