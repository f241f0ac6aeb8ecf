"""Parse and print: one module a command."""
