"""How a turn ended. Engines parse tool calls only in their front ends, so here markers tell."""

import re
from collections.abc import Iterable

from kvtier.protocol import Stop

# Such as <tool_call>, [TOOL_CALLS] and <start_function_call>, and those of gpt-oss and Llama.
_MARKER = re.compile(r"[<\[].*(tool|function).?call.*[>\]]|<\|(call|eom_id|python_tag)\|>", re.I)


def markers_in(vocabulary: dict[str, int]) -> set[int]:
    return {token for text, token in vocabulary.items() if _MARKER.fullmatch(text)}


def stop_of(output: Iterable[int], markers: set[int]) -> Stop:
    """Of an output that the model itself has ended."""
    if not markers:
        return ""
    return "end_turn" if markers.isdisjoint(output) else "tool_use"
