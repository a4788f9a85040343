"""`kvtier bench node`: a real server at the size of a large node, without a model."""
