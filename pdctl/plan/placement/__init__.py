"""Stage 3: the cores, NUMA nodes and devices of each engine and rank."""
