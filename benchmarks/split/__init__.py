"""What splitting costs and buys, on real vLLM: each goal beside its baseline, in one run."""
