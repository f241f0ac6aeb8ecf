"""What can be measured: one run, a rate sweep, a comparison, the KV transfer."""
