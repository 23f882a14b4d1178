"""What may stand in front of a test server: a reverse proxy, or a long way."""

import asyncio
import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

HOP_BY_HOP = {"connection", "transfer-encoding", "content-length"}


@contextlib.contextmanager
def proxy_to(url, prefix):
    """It serves the server under a path prefix, and rewrites nothing."""

    class Forward(BaseHTTPRequestHandler):
        def forward(self):
            if not self.path.startswith(f"{prefix}/"):
                self.send_error(404)
                return
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            with contextlib.closing(http.client.HTTPConnection(urlsplit(url).netloc)) as server:
                server.request(self.command, self.path.removeprefix(prefix), body, self.headers)
                answer = server.getresponse()
                content = answer.read()
            self.send_response_only(answer.status)
            for name, value in answer.getheaders():
                if name.lower() not in HOP_BY_HOP:
                    self.send_header(name, value)
            self.send_header("Content-Length", str(len(content)))
            with contextlib.suppress(ConnectionError):  # the browser has moved on
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = forward  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Forward) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}{prefix}/"
        proxy.shutdown()


@contextlib.contextmanager
def far_from(url, round_trip):
    """An address of the server at which all bytes take half of `round_trip` seconds each way."""
    loop, server = asyncio.new_event_loop(), urlsplit(url)

    async def relay(reader, writer):
        with contextlib.suppress(ConnectionError):
            while data := await reader.read(2**20):
                loop.call_later(round_trip / 2, writer.write, data)
        await asyncio.sleep(round_trip)
        writer.close()

    async def connect(reader, writer):
        far_reader, far_writer = await asyncio.open_connection(server.hostname, server.port)
        await asyncio.gather(relay(reader, far_writer), relay(far_reader, writer))

    listener = loop.run_until_complete(asyncio.start_server(connect, "127.0.0.1", 0))
    threading.Thread(target=loop.run_forever, daemon=True).start()
    try:
        yield f"http://127.0.0.1:{listener.sockets[0].getsockname()[1]}"
    finally:
        loop.call_soon_threadsafe(listener.close)
