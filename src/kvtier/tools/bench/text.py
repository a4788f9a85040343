"""Prompts of a known length."""

import random

# Each is one token in the paced engine's tokenizer and, after a space, in common real ones.
_COMMON = """the of and to in is that for it as with was on be by at this have from or one had not
but what all were when we there can an your which their said if do will each about how up out them
then she many some so these would other into has more her two like him see time could no make"""
WORDS = _COMMON.split()


def fresh_text(tokens: int) -> str:
    """Unseeded, so that no cache holds it from an earlier run."""
    return "".join(" " + word for word in random.choices(WORDS, k=tokens))
