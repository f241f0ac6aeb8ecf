"""How fast a model will run on given cores."""
