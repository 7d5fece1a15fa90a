"""Settings: what they are, and how flags, variables, files and keywords give them."""

from kvtide.settings.config_file import CONFIG_VERSION
from kvtide.settings.given import flag
from kvtide.settings.schema import Check, LibrarySettings, ServerSettings, Settings

__all__ = ["CONFIG_VERSION", "Check", "LibrarySettings", "ServerSettings", "Settings", "flag"]
