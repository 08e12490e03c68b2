import logging
import socket

import pytest

from harness.client import Client
from ragserve import RagPipeline
from ragserve.config import Settings
from ragserve.errors import UsageError
from ragserve.server.lifecycle import Server, listen
from ragserve.server.routes import page

KEY = "a-test-key"
WITH_KEY = {"Authorization": f"Bearer {KEY}"}


def test_the_key_guards_every_route_but_health_and_the_page(start):
    client = start(api_key=KEY)
    paths = client.get("/openapi.json", WITH_KEY).json["paths"] | {"/openapi.json": ["get"], "/nowhere": ["get"]}
    statuses = {
        (method, path): client.call(method.upper(), path.replace("{name}", "a.txt")).status
        for path, methods in paths.items()
        for method in methods
    }
    assert statuses.pop(("get", "/health")) == 200
    assert set(statuses.values()) == {401}
    assert {client.get(path).status for path in page.FILES} == {200}


@pytest.mark.parametrize("header", ["Bearer", f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", f"Basic {KEY}", KEY, "Bearer é"])
def test_a_wrong_key_is_refused(start, header):
    reply = start(api_key=KEY).get("/status", {"Authorization": header})
    assert (reply.status, reply.headers["WWW-Authenticate"]) == (401, "Bearer")


def test_the_key_is_never_logged_even_from_a_malformed_request(start, caplog):
    caplog.set_level(logging.DEBUG)
    client = start(api_key=KEY)
    assert client.get(f"/status?key={KEY}", WITH_KEY).status == 200
    with client.raw(f"GET /status HTTP/1.1\r\nAuthorization: Bearer {KEY}\0\r\n\r\n".encode()) as connection:
        assert b" 400 " in connection.recv(100)
    assert KEY not in caplog.text


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "rag.example"},
        {"Host": "localhost.rag.example"},
        {"Host": "192.0.2.1"},
        {"Host": "[oops"},
        {"Host": "rag.example", "Origin": "http://rag.example"},
        {"Origin": "https://rag.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
    ],
)
def test_a_foreign_host_or_origin_is_refused_with_the_setting_that_allows_it(fake, headers):
    reply = fake.post("/query", {"question": "q"}, headers)
    assert reply.status == 403
    assert "allowed_hosts" in reply.error
    assert "Access-Control-Allow-Origin" not in reply.headers


@pytest.mark.parametrize("host", ["localhost:8000", "LOCALHOST", "127.0.0.1:9000", "[::1]:8000"])
def test_the_servers_own_names_are_accepted_on_any_port(fake, host):
    assert fake.get("/status", {"Host": host, "Origin": f"http://{host}"}).status == 200


def test_an_allowed_name_works_behind_a_proxy_and_from_its_own_page(start):
    client = start(allowed_hosts="Rag.example, https://chat.example:3000", api_key=KEY)
    assert client.get("/status", WITH_KEY | {"Host": "rag.example", "Origin": "https://rag.example"}).status == 200
    origin = {"Origin": "https://chat.example:3000"}
    for reply, status in ((client.call("OPTIONS", "/query", None, origin), 204), (client.get("/status", origin), 401)):
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, origin["Origin"])


def test_listening_beyond_loopback_needs_a_key_or_an_explicit_choice(monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda address, family: address)
    with pytest.raises(UsageError, match=r"api_key.*allow_no_key"):
        listen(Settings.load(host="0.0.0.0"))
    for choice in ({"api_key": KEY}, {"allow_no_key": True}):
        assert listen(Settings.load(host="0.0.0.0", port=0, **choice)) == ("0.0.0.0", 0)


def test_beyond_loopback_any_address_and_the_machines_name_are_accepted():
    class Everywhere(socket.socket):
        def getsockname(self):
            return "0.0.0.0", super().getsockname()[1]

    listener = Everywhere()
    listener.bind(("127.0.0.1", 0))
    with Server(RagPipeline(), listener) as server:
        hosts = ("192.0.2.1:8000", socket.gethostname(), "rag.example")
        assert [Client(server.url).get("/", {"Host": host}).status for host in hosts] == [200, 200, 403]
