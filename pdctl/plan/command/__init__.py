"""Stage 5: each role's flags and variables, and then each engine's, with its ports and what it borrows."""
