"""Usage that lasts: who used which model, and when."""
