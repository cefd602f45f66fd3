"""Dataset formats, and what it takes to write one: subclass `Format` and register it."""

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
