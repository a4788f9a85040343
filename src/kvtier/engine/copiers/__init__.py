"""The ways to copy pages on each kind of device, and the self-test that chooses among them."""
