"""The requests to send: presets, traces and the user's own prompts."""
