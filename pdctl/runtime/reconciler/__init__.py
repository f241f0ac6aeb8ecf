"""Every decision about a running deployment, as a pure function. It reads no clock and does no I/O."""
