"""Every setting, and the places that it may come from."""

from kvtier.settings.display import describe, suggest, without_credentials
from kvtier.settings.fields import DEFAULT_HTTP_PORT, FIELD_TYPES, SIZE_FIELDS, Settings
from kvtier.settings.foreign.topology import Topology
from kvtier.settings.loading import SetUp, change_settings, load_settings, read_settings, set_up
from kvtier.settings.remote import remote_directory, remote_scheme
from kvtier.settings.sources import ENV_PREFIX, to_environment

__all__ = [
    "DEFAULT_HTTP_PORT",
    "ENV_PREFIX",
    "FIELD_TYPES",
    "SIZE_FIELDS",
    "SetUp",
    "Settings",
    "Topology",
    "change_settings",
    "describe",
    "load_settings",
    "read_settings",
    "remote_directory",
    "remote_scheme",
    "set_up",
    "suggest",
    "to_environment",
    "without_credentials",
]
