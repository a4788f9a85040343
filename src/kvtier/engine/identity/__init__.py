"""What tells one model's KV from another's."""
