"""RAM and the tiers below it: what is read, written and evicted, and when."""
