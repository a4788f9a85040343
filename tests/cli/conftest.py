from tests.support.servers import lab  # noqa: F401
