"""What a deployment keeps on disk."""
