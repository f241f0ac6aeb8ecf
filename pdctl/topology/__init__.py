"""What the user wants: the topology file's schema, loading and errors."""
