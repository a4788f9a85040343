"""The error that users see without a traceback."""


class UserError(ValueError):
    """A mistake in input or set-up. The message names the cause and the fix."""


class Refusal(UserError, SystemExit):
    """In an engine: if nobody catches it, Python ends with its one line and no traceback."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = f"kvtier: {message}"
