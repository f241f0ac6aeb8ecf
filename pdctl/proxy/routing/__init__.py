"""When a request may go, and to which engines."""
