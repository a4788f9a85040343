"""Brings what waiting requests will load into RAM, in their order and within a budget."""
