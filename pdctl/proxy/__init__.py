"""The HTTP data path. It runs as a process of its own."""
