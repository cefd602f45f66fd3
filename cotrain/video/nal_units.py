"""What the packets of H.264 and HEVC say of themselves, read without decoding them."""

from dataclasses import dataclass
from typing import Self

import av
from av.video.codeccontext import VideoCodecContext

_START_CODE = b"\0\0\1"
_H264_SLICE, _H264_IDR_SLICE, _H264_MESSAGE, _H264_DELIMITER = 1, 5, 6, 9
_HEVC_UNREFERENCED_SLICES = {0, 2, 4, 6, 8}
_HEVC_DELIMITER, _HEVC_MESSAGES = 35, {39, 40}
_ORIENTATION, _CHECKSUM = b"\x2f", b"\x84"  # kinds of message (SEI)
_HEVC_ARRAYS = 22  # where the header's count of parameter arrays is


@dataclass(frozen=True)
class NalUnits:
    """How one stream's packets divide into units."""

    is_hevc: bool
    length_bytes: int  # before each unit; 0 where start codes part them
    has_layers: bool  # then a higher layer may refer to a picture that its own layer does not

    @classmethod
    def of(cls, decoder: VideoCodecContext) -> Self | None:
        """None for other codecs."""
        if decoder.name not in ("h264", "hevc"):
            return None
        header, is_hevc = decoder.extradata or b"", decoder.name == "hevc"
        at = _HEVC_ARRAYS - 1 if is_hevc else 4
        if len(header) <= at or header.startswith((_START_CODE, b"\0" + _START_CODE)):
            return cls(is_hevc, 0, is_hevc)
        return cls(is_hevc, (header[at] & 3) + 1, is_hevc and header[at] >> 3 & 7 != 1)

    def refreshes_gradually(self, keyframe: av.Packet) -> bool:
        """Whether this keyframe only begins a sweep of intra-refresh, so that whole pictures come later."""
        if self.is_hevc:
            return False
        for unit in self._split(keyframe):
            if unit[0] & 0x1F in (_H264_SLICE, _H264_IDR_SLICE):
                # After a first bit for the position, an intra slice has the type 2 or 7 in Exp-Golomb code.
                start = int.from_bytes(unit[1:2])
                return unit[0] & 0x1F == _H264_SLICE and start >> 4 != 0b1011 and start != 0b10001000
        return False

    def trimmed(self, packet: av.Packet, *, is_shown: bool) -> av.Packet | None:
        """Without the messages that could mislead the decoder. None if the picture is neither shown nor referred to."""
        if self._starts_with_needed_slice(packet):
            return packet
        units = self._split(packet)
        if not is_shown and units and all(map(self._is_dispensable, units)):
            return None
        kept = [unit for unit in units if not self._misleads(unit)]
        if len(kept) == len(units) or not kept:
            return packet
        shorter = self._joined(kept)
        shorter.pts = packet.pts
        return shorter

    def bare_reference(self, packet: av.Packet) -> av.Packet | None:
        """With no time and no messages. None if no other picture refers to this one."""
        kept = [unit for unit in self._split(packet) if not self._is_dispensable(unit)]
        return self._joined(kept) if kept else None

    def trimmed_header(self, header: bytes) -> bytes:
        """HEVC's header holds messages too."""
        if not self.is_hevc:
            return header
        if not self.length_bytes:
            return _START_CODE.join(unit for unit in header.split(_START_CODE) if not unit or not self._misleads(unit))
        arrays: list[bytes] = []
        start = _HEVC_ARRAYS + 1
        while start + 3 <= len(header) and len(arrays) < header[_HEVC_ARRAYS]:
            stop = start + 3
            for _ in range(int.from_bytes(header[start + 1 : stop])):
                stop += 2 + int.from_bytes(header[stop : stop + 2])
            arrays.append(header[start:stop])
            start = stop
        kept = [array for array in arrays if array[0] & 0x3F not in _HEVC_MESSAGES]
        return header[:_HEVC_ARRAYS] + bytes([len(kept)]) + b"".join(kept)

    def _starts_with_needed_slice(self, packet: av.Packet) -> bool:
        """The usual packet of H.264, which need not be taken apart: messages come before a picture's slices."""
        if self.is_hevc or not 0 < self.length_bytes < packet.size:
            return False
        header = memoryview(packet)[self.length_bytes]
        return header > 0x1F and header & 0x1F == _H264_SLICE  # the upper bits say that it is referred to

    def _split(self, packet: av.Packet) -> list[bytes]:
        """No units if the lengths do not add up, which is for the decoder to judge."""
        content, size = bytes(packet), self.length_bytes
        if not size:
            return [unit for unit in content.split(_START_CODE)[1:] if unit]
        units, stop = [], 0
        while (start := stop + size) < len(content):
            stop = start + int.from_bytes(content[stop:start])
            units.append(content[start:stop])
        return units if stop == len(content) and all(units) else []

    def _joined(self, units: list[bytes]) -> av.Packet:
        size = self.length_bytes
        return av.Packet(b"".join((len(unit).to_bytes(size) if size else _START_CODE) + unit for unit in units))

    def _is_dispensable(self, unit: bytes) -> bool:
        if self.is_hevc:
            kind = unit[0] >> 1
            is_unreferenced = kind in _HEVC_UNREFERENCED_SLICES and not self.has_layers
            return is_unreferenced or kind == _HEVC_DELIMITER or kind in _HEVC_MESSAGES
        return unit[0] in (_H264_SLICE, _H264_MESSAGE, _H264_DELIMITER)  # the whole byte: its reference bits are 0

    def _misleads(self, unit: bytes) -> bool:
        """An orientation holds for some frames only. HEVC is decoded strictly, so any damaged message would stop it."""
        if self.is_hevc:
            return unit[0] >> 1 in _HEVC_MESSAGES and unit[2:3] != _CHECKSUM
        return unit[0] == _H264_MESSAGE and unit[1:2] == _ORIENTATION
