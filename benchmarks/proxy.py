"""A loopback proxy in front of an S3 server: it delays, logs and spoils requests. The tests use it too."""

import asyncio
import contextlib
import re
import socket
import threading
from collections.abc import Callable
from urllib.parse import unquote

FAULTS = ("503", "dropped", "unanswered", "cut off", "short")
_EXPIRED = "<Error><Code>ExpiredToken</Code><Message>The provided token has expired.</Message></Error>"


def _answer(status: str, body: str = "") -> bytes:
    return f"HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nConnection: close\r\n\r\n{body}".encode()


_OWN_ANSWERS = {
    "400": _answer("400 Bad Request"),
    "403": _answer("403 Forbidden"),
    "503": _answer("503 Service Unavailable"),
    "expired": _answer("400 Bad Request", _EXPIRED),
    "dropped": b"",
}


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def client_environment(port: int) -> dict[str, str]:
    """Dummy keys, and nothing that leads an S3 client anywhere but to this port."""
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ENDPOINT_URL_S3": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "no_proxy": "127.0.0.1",
    }


class Proxy:
    """`fault` is given each request, as "GET /bucket/key", and returns None or what is to go wrong.

    That is one of FAULTS, "400", "403", "silent" or "trickling". Requests that carry `expired_token` are refused.
    """

    def __init__(self, upstream: int, delay: float = 0) -> None:
        self.delay = delay
        self.fault: Callable[[str], str | None] = lambda request: None
        self.requests: list[str] = []
        self.bytes_returned = 0
        self.expired_token: str | None = None
        self._upstream = upstream
        self._socket = socket.create_server(("127.0.0.1", 0), backlog=512)
        self.port = self._socket.getsockname()[1]

    def __enter__(self) -> "Proxy":
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *details: object) -> None:
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def _run(self) -> None:
        async def serve() -> None:
            server = await asyncio.start_server(self._connection, sock=self._socket, backlog=512)
            await self._stop.wait()
            server.close()

        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(serve())

    async def _connection(self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._upstream)
        fault = None

        async def answers() -> None:
            with contextlib.suppress(OSError), contextlib.closing(to_client):
                while data := await from_server.read(1 << 20):
                    if fault in ("unanswered", "cut off") and not data.startswith(b"HTTP/1.1 100"):
                        to_client.write(data[: data.find(b"\r\n\r\n") + 5] if fault == "cut off" else b"")
                        return
                    while fault == "trickling" and data:
                        to_client.write(data[:1])
                        data = data[1:]
                        await to_client.drain()
                        await asyncio.sleep(0.1)
                    self.bytes_returned += len(data)
                    to_client.write(data)
                    await to_client.drain()

        answering = asyncio.create_task(answers())
        with contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
            while True:
                head = await from_client.readuntil(b"\r\n\r\n")
                self.requests.append(request := unquote(head.partition(b" HTTP/")[0].decode()))
                fault = self.fault(request)
                if self.expired_token and self.expired_token.encode() in head:
                    fault = "400" if request.startswith("HEAD") else "expired"
                await asyncio.sleep(self.delay)
                if fault in _OWN_ANSWERS:
                    to_client.write(_OWN_ANSWERS[fault])
                    break
                if fault == "silent":
                    await from_client.read()  # until the client hangs up
                    break
                if fault == "short":  # a well-formed answer, with only the first byte of the range
                    head = re.sub(rb"bytes=(\d+)-\d+", rb"bytes=\1-\1", head)
                to_server.write(head)
                length = re.search(rb"(?i)\ncontent-length: *(\d+)", head)
                left = int(length[1]) if length else 0
                while left and (data := await from_client.read(min(left, 1 << 20))):
                    left -= len(data)
                    to_server.write(data)
                    await to_server.drain()
        answering.cancel()
        to_client.close()
        to_server.close()
