"""A Plan as text, as JSON and as a shell script."""
