"""Render a topology for another system."""
