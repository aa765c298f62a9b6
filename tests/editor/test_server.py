"""The editor's server: its listening address, its Host and Origin checks, and the files that it serves."""

import http.client
from contextlib import closing

import psutil
import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from iarap.editor.server import HOST, EditorServer, create_listener
from iarap.errors import InputError


@pytest.fixture(scope="module")
def server():
    with create_listener(0) as listener, closing(EditorServer(listener)) as server:
        server.publish_messages({"state": {"title": "private"}})
        yield server


def open_websocket(server, origin):
    return connect(f"ws://{HOST}:{server.port}", origin=origin, proxy=None, open_timeout=120)


def send_get_request(server, path="/", **headers):
    connection = http.client.HTTPConnection(HOST, server.port)
    connection.request("GET", path, headers=headers)
    with connection.getresponse() as response:
        response.read()
    connection.close()
    return response


def test_server_listens_on_loopback_only(server):
    connections = psutil.Process().net_connections()
    addresses = [connection.laddr for connection in connections if connection.status == "LISTEN"]
    assert [address.ip for address in addresses if address.port == server.port] == ["127.0.0.1"]


def test_create_listener_rejects_port_in_use(server):
    with pytest.raises(InputError, match="in use"):
        create_listener(server.port)


def test_websocket_accepts_only_same_origin(server):
    with open_websocket(server, f"http://{HOST}:{server.port}") as websocket:
        assert b"private" in websocket.recv()
    for origin in ("http://other.invalid", f"http://{HOST}:1", "null"):
        with pytest.raises(InvalidStatus, match="403"):
            open_websocket(server, origin)


def test_host_header_may_have_tunnel_port(server):
    response = send_get_request(server, Host="localhost:9")
    assert response.status == 200
    assert response.headers["Content-Security-Policy"] == (
        "default-src 'self'; connect-src ws://localhost:9; img-src data:; frame-ancestors 'none'"
    )


@pytest.mark.parametrize("host", ["other.invalid", "localhost.invalid:80"])
def test_non_loopback_host_header_is_rejected(server, host):
    assert send_get_request(server, Host=host, Origin=f"http://{host}").status == 403


def test_only_page_files_are_served(server):
    assert send_get_request(server, "/main.js").headers["Content-Type"].startswith("text/javascript")
    for path in ("/../server.py", "/server.py", "/no.js"):
        assert send_get_request(server, path).status == 404
