"""What the machine has, read under any root."""
