"""Messages between xcheck and a worker. Large arrays go by memory-mapped file."""

import mmap
import os
import pickle
import tempfile
from multiprocessing.connection import Connection
from typing import Any

_MAPPED_FROM = 1 << 18
_ALIGNMENT = 64


class Channel:
    def __init__(self, connection: Connection, folder: str) -> None:
        self.connection, self.folder = connection, folder

    def send(self, message: Any) -> None:
        large: list[memoryview] = []

        def is_small(buffer: pickle.PickleBuffer) -> bool:
            if (raw := buffer.raw()).nbytes >= _MAPPED_FROM:
                large.append(raw)
            return raw.nbytes < _MAPPED_FROM

        body = pickle.dumps(message, protocol=5, buffer_callback=is_small)
        path, spans = None, []
        if large:
            descriptor, path = tempfile.mkstemp(dir=self.folder)
            with open(descriptor, "wb") as file:
                for raw in large:
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    spans.append((file.tell(), file.write(raw)))
        self.connection.send((body, path, spans))

    def receive(self) -> Any:
        body, path, spans = self.connection.recv()
        if path is None:
            return pickle.loads(body)
        with open(path, "rb") as file:
            mapped = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
        os.unlink(path)
        return pickle.loads(body, buffers=[mapped[start : start + size] for start, size in spans])
