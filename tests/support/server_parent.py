"""The parent of forked cache servers, each of which would spend most of a second on imports."""

import botocore.session  # noqa: F401
from typer.testing import CliRunner

import kvtier.backends.s3
import kvtier.backends.valkey
import kvtier.server.main  # noqa: F401
from kvtier.cli import app
from tests.support.forking import fork_for_each_order

CliRunner().invoke(app, ["--version"])  # Typer imports pydantic only when it first parses
fork_for_each_order()
