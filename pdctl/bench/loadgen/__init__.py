"""Sending requests on time, and recording what comes back."""
