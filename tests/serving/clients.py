"""A client of the authors' protocol, written from its description and sharing no code with the server."""

import msgpack
import numpy as np
from websockets.sync.client import connect


def encode(value):
    def array(item):
        return {b"__ndarray__": True, b"data": item.tobytes(), b"dtype": item.dtype.str, b"shape": item.shape}

    return msgpack.packb(value, default=array)


def decode(data):
    def array(item):
        return np.ndarray(item[b"shape"], item[b"dtype"], item[b"data"]) if b"__ndarray__" in item else item

    return msgpack.unpackb(data, object_hook=array)


class AuthorsClient:
    def __init__(self, url, **options):
        self.socket = connect(
            url, compression=None, max_size=None, ping_interval=None, proxy=None, **options
        ).__enter__()
        self.handshake = decode(self.socket.recv(60))

    def send(self, message):
        self.socket.send(message if isinstance(message, bytes | str) else encode(message))
        reply = self.socket.recv(120)
        if isinstance(reply, str):
            raise RuntimeError(reply)
        return decode(reply)


def examples_of(case):
    columns = {
        "image": "images",
        "lang": "instruction",
        "state": "state",
        "pointmap": "pointmap",
        "pointmap_valid": "pointmap_valid",
    }
    rows = [{key: case[name][row] for key, name in columns.items()} for row in range(len(case["images"]))]
    return [row | {"image": list(row["image"]), "lang": str(row["lang"])} for row in rows]
