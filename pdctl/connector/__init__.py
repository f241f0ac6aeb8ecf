"""The tmpfs KV connector."""
