"""Measure deployments, and choose between layouts."""
