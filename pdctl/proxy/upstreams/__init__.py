"""The engines behind the proxy, and their health."""
