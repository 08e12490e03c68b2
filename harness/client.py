"""A plain HTTP client that sends exactly what a test gives it."""

import json
import socket
import time
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPMessage
from urllib.parse import urlsplit

from prometheus_client.parser import text_string_to_metric_families

PATIENCE_S = 120


def until(condition):
    """Waits for something that another thread or process is about to do."""
    deadline = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)
    return result


def events_in(text):
    """The name and data of each server-sent event."""
    blocks = [dict(line.split(": ", 1) for line in block.split("\n")) for block in text.split("\n\n") if block]
    return [(block["event"], json.loads(block["data"])) for block in blocks if "data" in block]


@dataclass
class Reply:
    status: int
    headers: HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)

    @property
    def error(self):
        assert set(self.json["error"]) == {"message", "type", "param", "code"}
        return self.json["error"]["message"]


class Client:
    def __init__(self, url, pipeline=None):
        self.url, self.pipeline = url, pipeline
        self.port = urlsplit(url).port

    def send(self, method, path, body=None, headers=None):
        """The connection, with the request sent and the response unread."""
        connection = HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE_S)
        connection.request(method, path, json.dumps(body) if isinstance(body, dict) else body, headers or {})
        return connection

    def call(self, method, path, body=None, headers=None):
        return finish(self.send(method, path, body, headers))

    def get(self, path, headers=None):
        return self.call("GET", path, None, headers)

    def post(self, path, body, headers=None):
        return self.call("POST", path, body, headers)

    def raw(self, data):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE_S)
        connection.sendall(data)
        return connection

    def metric(self, name, **labels):
        samples = [s for family in text_string_to_metric_families(self.get("/metrics").text) for s in family.samples]
        return sum(s.value for s in samples if s.name == f"ragserve_{name}" and labels.items() <= s.labels.items())


def finish(connection):
    try:
        response = connection.getresponse()
        return Reply(response.status, response.headers, response.read().decode())
    finally:
        connection.close()
