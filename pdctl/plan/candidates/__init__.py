"""Stage 2: each role's share of the host, and the dtypes, shapes and connectors to try, the best first."""
