"""What engines and the server share: messages, the wire, keys and the pool's mapping."""

from kvtier.protocol.messages import *  # noqa: F403
