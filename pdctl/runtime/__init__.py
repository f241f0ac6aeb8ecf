"""Carry a Plan out, and keep it alive."""
