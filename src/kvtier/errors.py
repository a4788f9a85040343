"""The error that users see without a traceback."""


class UserError(ValueError):
    """A mistake in input or set-up. The message names the cause and the fix."""
