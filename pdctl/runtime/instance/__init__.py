"""One engine or proxy process: starting, checking and stopping it."""
