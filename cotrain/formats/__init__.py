"""Dataset formats, and what it takes to write one: subclass `Format` and register it."""

from cotrain.errors import DataFault
from cotrain.formats.base import Format, Listing, NamedPart, NumericColumn, Schema, Settings, Table
from cotrain.formats.conformance import check_format
from cotrain.formats.detect import register_format
from cotrain.recipe.section import Section
from cotrain.storage.base import File, Storage
from cotrain.video.align import Segment
from cotrain.video.decode import Video
from cotrain.video.images import ArrayFootage, EncodedFootage

__all__ = [
    "ArrayFootage",
    "DataFault",
    "EncodedFootage",
    "File",
    "Format",
    "Listing",
    "NamedPart",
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
