"""An independent read of RLDS shards: whole records, parsed a byte at a time."""

import io
import struct


def read_shards(paths):
    """For each record, its lists by key."""
    episodes = []
    for path in paths:
        file = io.BytesIO(path.read_bytes())
        while head := file.read(12):
            [(_, features)] = _message(file.read(struct.unpack("<QI", head)[0]))
            entries = (dict(_message(entry)) for _, entry in _message(features))
            episodes.append({entry[1].decode(): _list(entry[2]) for entry in entries})
            file.read(4)
    return episodes


def _list(feature):
    [(kind, content)] = _message(feature)
    values = [value for _, value in _message(content)]
    if kind == 1 or not values:
        return values
    if kind == 2:
        return [number for (number,) in struct.iter_unpack("<f", values[0])]
    file, numbers = io.BytesIO(values[0]), []
    while file.tell() < len(values[0]):
        numbers.append((_varint(file) + 2**63) % 2**64 - 2**63)
    return numbers


def _message(content):
    file, fields = io.BytesIO(content), []
    while file.tell() < len(content):
        fields.append((_varint(file) >> 3, file.read(_varint(file))))
    return fields


def _varint(file):
    [byte] = file.read(1)
    return byte if byte < 128 else byte - 128 + 128 * _varint(file)
