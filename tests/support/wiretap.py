"""A relay on the loopback that keeps all that its clients send."""

import contextlib
import socket
import threading


class Wiretap(contextlib.AbstractContextManager):
    def __init__(self, port):
        self.sent, self._port = [], port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, far = (
                    self._listener.accept()[0],
                    socket.create_connection(("127.0.0.1", self._port)),
                )
                self.sent.append(bytearray())
                for ends in ((near, far, self.sent[-1]), (far, near, bytearray())):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._relay, args=ends, daemon=True).start()

    @staticmethod
    def _relay(source, sink, copy):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                copy += data
                sink.sendall(data)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)

    def __exit__(self, *_):
        self._listener.close()
