"""Which chunks exist, where they are, and who keeps them there."""
