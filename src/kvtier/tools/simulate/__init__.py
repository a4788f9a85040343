"""Replays request traces through the index and the policies that serve."""
