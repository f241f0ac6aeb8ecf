"""From a recording to figures."""
