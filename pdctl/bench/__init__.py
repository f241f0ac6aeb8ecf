"""Measuring servers and layouts: `pdctl bench` and `pdctl tune`."""
