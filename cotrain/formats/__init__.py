"""Dataset formats, and what it takes to write one: subclass `Format` and register it."""

from typing import TYPE_CHECKING

from cotrain.lazy import lazy_attributes

if TYPE_CHECKING:
    from cotrain.errors import DataFault
    from cotrain.formats.conformance import check_format
    from cotrain.formats.protocol import Format, Listing, Settings, Table
    from cotrain.formats.registry import register_format
    from cotrain.formats.schema import NumericColumn, Schema
    from cotrain.media.timeline import Segment
    from cotrain.media.video import Video
    from cotrain.recipe.section import Section
    from cotrain.storage.file import File, Storage

__all__ = [
    "DataFault",
    "File",
    "Format",
    "Listing",
    "NumericColumn",
    "Schema",
    "Section",
    "Segment",
    "Settings",
    "Storage",
    "Table",
    "Video",
    "check_format",
    "register_format",
]

# Imported on first use, so that a worker which is sent a format's footage loads neither pydantic nor pyarrow.
_HOMES = {
    "DataFault": "errors",
    "File": "storage.file",
    "Format": "formats.protocol",
    "Listing": "formats.protocol",
    "NumericColumn": "formats.schema",
    "Schema": "formats.schema",
    "Section": "recipe.section",
    "Segment": "media.timeline",
    "Settings": "formats.protocol",
    "Storage": "storage.file",
    "Table": "formats.protocol",
    "Video": "media.video",
    "check_format": "formats.conformance",
    "register_format": "formats.registry",
}
__getattr__ = lazy_attributes(__name__, _HOMES)


def __dir__() -> list[str]:
    return __all__
