"""The proxy as a process: its sockets, its own routes, and its two ways of running."""
