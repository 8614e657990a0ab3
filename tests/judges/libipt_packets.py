"""libipt's packet encoder and decoder. A packet is its name and the fields of its payload."""

import ctypes
import struct
from functools import cache

from tests.judges.libipt import require

END_OF_STREAM = -7

# enum pt_packet_type from its third member on, with each payload's layout in struct pt_packet.
LAYOUTS = {
    "pad": "",
    "psb": "",
    "psbend": "",
    "fup": "IQ",  # compression, address
    "tip": "IQ",
    "tip_pge": "IQ",
    "tip_pgd": "IQ",
    "tnt_8": "BQ",  # count, bits
    "tnt_64": "BQ",
    "mode": "II",  # leaf, bits
    "pip": "QI",
    "vmcs": "Q",
    "cbr": "B",
    "tsc": "Q",
    "tma": "HH",
    "mtc": "B",
    "cyc": "Q",
    "stop": "",
    "ovf": "",
    "mnt": "Q",
    "exstop": "I",
    "mwait": "II",
    "pwre": "BBB",
    "pwrx": "BBB",
    "ptw": "QBB",  # payload, size code, whether a FUP follows
}
NAMES = [None, None, *LAYOUTS]
_PACKETS = {name: struct.Struct(f"IB3x{layout}") for name, layout in LAYOUTS.items()}
_PACKET_SIZE = 24


@cache
def _library():
    require()
    library = ctypes.CDLL("libipt.so.2")
    library.pt_alloc_encoder.restype = library.pt_pkt_alloc_decoder.restype = ctypes.c_void_p
    return library


def _config(buffer):
    """The start of struct pt_config, which libipt fills up with zeros."""
    start = ctypes.addressof(buffer)
    return struct.pack("3Q", 24, start, start + len(buffer))


@cache
def _encoder():
    buffer = ctypes.create_string_buffer(32)
    return ctypes.c_void_p(_library().pt_alloc_encoder(_config(buffer))), buffer


def encode(name, *fields):
    """The bytes of one packet."""
    encoder, buffer = _encoder()
    packet = _PACKETS[name].pack(NAMES.index(name), 0, *fields).ljust(_PACKET_SIZE, b"\0")
    _library().pt_enc_sync_set(encoder, ctypes.c_uint64(0))
    size = _library().pt_enc_next(encoder, packet)
    assert size > 0, (name, fields, size)
    return buffer.raw[:size]


def decode(data):
    """The offset, size, name and fields of each packet. After an error it goes to the next PSB."""
    library = _library()
    buffer = (ctypes.c_char * len(data)).from_buffer_copy(data)
    decoder = ctypes.c_void_p(library.pt_pkt_alloc_decoder(_config(buffer)))
    packet, offset = ctypes.create_string_buffer(_PACKET_SIZE), ctypes.c_uint64()
    status = library.pt_pkt_sync_forward(decoder)
    while status != END_OF_STREAM:
        library.pt_pkt_get_offset(decoder, ctypes.byref(offset))
        ctypes.memset(packet, 0, _PACKET_SIZE)
        status = library.pt_pkt_next(decoder, packet, ctypes.c_size_t(_PACKET_SIZE))
        if status >= 0:
            name = NAMES[packet.raw[0]]
            _, size, *fields = _PACKETS[name].unpack_from(packet)
            yield offset.value, size, name, *fields
        elif status != END_OF_STREAM:
            yield offset.value, 0, "error"
            status = library.pt_pkt_sync_forward(decoder)
    library.pt_pkt_free_decoder(decoder)
