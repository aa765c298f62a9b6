"""The loopback server for the page's files and its websocket. It rejects requests from other origins."""

import contextlib
import json
import logging
import re
import socket
import struct
import threading
from collections.abc import Callable, Mapping
from http import HTTPStatus
from importlib.resources import files
from typing import Any

import numpy as np
from websockets.exceptions import ConnectionClosed
from websockets.http11 import Request, Response
from websockets.sync.server import ServerConnection, serve

from iarap.errors import InputError

HOST = "127.0.0.1"
DEFAULT_PORTS = range(8080, 9080)
# Any port is accepted, because an SSH tunnel may change it.
LOOPBACK_HOST_PATTERN = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?")
# websockets would log each request for a file as a failed handshake.
SILENT_LOGGER = logging.Logger("iarap.editor", logging.CRITICAL)
MIME_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}
# The order in which pending messages are sent. A kind may depend on those before it.
MESSAGE_ORDER = ("shape", "overlays", "pose", "strain", "state", "download")
ALIGNMENT_BYTES = 4  # which JavaScript's Float32Array and Uint32Array require


def encode_message(kind: str, content: Mapping[str, Any]) -> bytes:
    """Encode a message of this `kind`, whose `content` is JSON data that may contain NumPy arrays.

    Returns:
        The length of a JSON header as a little-endian uint32, that header, and the arrays' data. The header
        represents an array by its `dtype`, its `length` and its `byteOffset` from the header's end. The
        header and each array are padded to ALIGNMENT_BYTES.
    """
    buffers: list[bytes] = []
    byte_offset = 0

    def encode_array(array: Any) -> dict[str, Any]:
        nonlocal byte_offset
        reference = {"dtype": array.dtype.name, "byteOffset": byte_offset, "length": array.size}
        padding = bytes(-array.nbytes % ALIGNMENT_BYTES)
        buffers.append(np.ascontiguousarray(array).tobytes() + padding)
        byte_offset += len(buffers[-1])
        return reference

    header = json.dumps({"kind": kind, **content}, default=encode_array).encode()
    header += b" " * (-len(header) % ALIGNMENT_BYTES)
    return b"".join([struct.pack("<I", len(header)), header, *buffers])


def _is_request_allowed(request: Request) -> bool:
    """Return whether `request` has one loopback Host header, and a matching Origin header or none.

    The Host check prevents DNS rebinding, and the Origin check prevents cross-site requests.
    """
    hosts = request.headers.get_all("Host")
    if len(hosts) != 1 or not LOOPBACK_HOST_PATTERN.fullmatch(hosts[0]):
        return False
    return request.headers.get_all("Origin") in ([], [f"http://{hosts[0]}"])


def _handle_http_request(connection: ServerConnection, request: Request) -> Response | None:
    """Return an error or a page file in response to `request`, or None to continue a websocket handshake."""
    if not _is_request_allowed(request):
        return connection.respond(HTTPStatus.FORBIDDEN, f"Open the editor at {HOST} or localhost.\n")
    if "Upgrade" in request.headers:
        return None

    file_name = request.path.partition("?")[0][1:] or "index.html"
    page_files = {file.name: file for file in files("iarap.editor").joinpath("page").iterdir()}
    mime_type = MIME_TYPES.get(file_name.rpartition(".")[2])
    if file_name not in page_files or mime_type is None:
        return connection.respond(HTTPStatus.NOT_FOUND, "File not found.\n")
    response = connection.respond(HTTPStatus.OK, page_files[file_name].read_text("utf-8"))
    del response.headers["Content-Type"]  # assignment would add a second value
    response.headers["Content-Type"] = f"{mime_type}; charset=utf-8"
    response.headers["Cache-Control"] = "no-store"
    host = request.headers["Host"]
    policy = f"default-src 'self'; connect-src ws://{host}; img-src data:; frame-ancestors 'none'"
    response.headers["Content-Security-Policy"] = policy
    return response


class PageConnection:
    """The websocket of one open page. A slow page only receives the latest message of each kind."""

    def __init__(self, connection: ServerConnection) -> None:
        self._connection = connection
        self._condition = threading.Condition()
        self._pending_messages: dict[str, bytes] = {}  # by kind
        self._is_closed = False
        threading.Thread(target=self._run_send_loop, daemon=True).start()

    def enqueue_messages(self, messages: Mapping[str, bytes]) -> None:
        """Queue encoded `messages` by kind, replacing unsent messages of the same kinds."""
        with self._condition:
            if not self._is_closed:
                self._pending_messages |= messages
                self._condition.notify()

    def send_message(self, kind: str, content: Mapping[str, Any]) -> None:
        """Encode `content` as a message of this `kind`, and queue it for this page only."""
        self.enqueue_messages({kind: encode_message(kind, content)})

    def close(self) -> None:
        """Discard the unsent messages, and close the websocket."""
        with self._condition:
            self._is_closed = True
            self._pending_messages = {}
            self._condition.notify()
        self._connection.close()

    def _run_send_loop(self) -> None:
        with contextlib.suppress(ConnectionClosed):
            while True:
                with self._condition:
                    self._condition.wait_for(lambda: self._pending_messages or self._is_closed)
                    if self._is_closed:
                        return
                    messages = self._pending_messages
                    self._pending_messages = {}
                for kind in sorted(messages, key=MESSAGE_ORDER.index):
                    self._connection.send(messages[kind])


def _ignore_message(message: dict[str, Any], page: PageConnection) -> None:
    pass


class EditorServer:
    """Serves the page on `listener`. A page that connects receives the latest message of each published kind.

    Attributes:
        port: The port of `listener`.
        pages: The connected pages, from oldest to newest. The list is replaced, never modified.
        message_handler: Called with each received message, on the thread of its page. It also gets a
            `release` action whenever a page connects or disconnects, which ends an interrupted drag.
    """

    def __init__(self, listener: socket.socket) -> None:
        self.port: int = listener.getsockname()[1]
        self.pages: list[PageConnection] = []
        self.message_handler: Callable[[dict[str, Any], PageConnection], None] = _ignore_message
        self._latest_messages: dict[str, bytes] = {}  # by kind
        self._lock = threading.Lock()
        self._server = serve(
            self._handle_connection,
            sock=listener,
            process_request=_handle_http_request,
            compression=None,
            logger=SILENT_LOGGER,
            ping_timeout=None,
            close_timeout=1,
        )
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _handle_connection(self, connection: ServerConnection) -> None:
        page = PageConnection(connection)
        with self._lock:
            self.pages = [*self.pages, page]
            page.enqueue_messages(self._latest_messages)
        try:
            self.message_handler({"action": "release"}, page)
            with contextlib.suppress(ConnectionClosed, ValueError):
                for text in connection:
                    message = json.loads(text)
                    if isinstance(message, dict):
                        self.message_handler(message, page)
        finally:
            with self._lock:
                self.pages = [other for other in self.pages if other is not page]
            page.close()
            self.message_handler({"action": "release"}, page)

    def publish_messages(self, contents: Mapping[str, Mapping[str, Any]]) -> None:
        """Send one message for each kind in `contents` to all current and future pages."""
        messages = {kind: encode_message(kind, content) for kind, content in contents.items()}
        with self._lock:
            self._latest_messages |= messages
            for page in self.pages:
                page.enqueue_messages(messages)

    def close(self) -> None:
        """Stop listening, and disconnect all pages."""
        self.message_handler = _ignore_message  # so that the pages' threads do not keep the session alive
        self._server.shutdown()
        for page in self.pages:
            page.close()


def create_listener(port: int | None) -> socket.socket:
    """Listen on HOST at `port`: any free port for 0, and the first free one of DEFAULT_PORTS for None."""
    candidates = DEFAULT_PORTS if port is None else [port]
    for candidate in candidates:
        with contextlib.suppress(OSError, OverflowError):
            return socket.create_server((HOST, candidate))
    raise InputError(
        f"The port {port or DEFAULT_PORTS[0]} is in use or not allowed. Choose another with --port."
    )
