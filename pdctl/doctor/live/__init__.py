"""Facts from this machine."""
