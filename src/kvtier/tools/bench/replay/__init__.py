"""`bench replay`: a recorded trace, sent to real engines with its timing."""
