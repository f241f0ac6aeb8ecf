"""Facts from text that a user pasted."""
