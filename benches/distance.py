"""A loopback proxy that makes a server seem far away."""

import asyncio
import contextlib
import threading
from urllib.parse import urlsplit


@contextlib.contextmanager
def delayed(url, round_trip):
    """`url`, through a proxy that holds what the client sends for `round_trip` seconds."""
    loop, port = asyncio.new_event_loop(), urlsplit(url).port

    async def carry(reader, writer, delay):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                loop.call_later(delay, writer.write, data)
        loop.call_later(delay, writer.close)

    async def serve(reader, writer):
        replies, requests = await asyncio.open_connection("127.0.0.1", port)
        await asyncio.gather(carry(reader, requests, round_trip), carry(replies, writer, 0))

    server = loop.run_until_complete(asyncio.start_server(serve, "127.0.0.1", 0))
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    try:
        yield url.replace(f":{port}/", f":{server.sockets[0].getsockname()[1]}/")
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        server.close()
