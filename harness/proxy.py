"""The shipped nginx.conf, run on loopback before two replicas."""

import ssl
import subprocess
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import aiohttp

from harness.servers import free_port, question

SHIPPED = Path(__file__).parents[1] / "deploy" / "nginx.conf"
NAME = "rag.example.com"
KEY = "failover"
FAILURES = 4


@contextmanager
def nginx(folder: Path, replica_ports: Sequence[int]) -> Iterator[int]:
    """The shipped file with only its ports and certificate changed. Yields the port."""
    port = free_port()
    certificate = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", f"/CN={NAME}"]
    subprocess.run([*certificate, "-keyout", "key.pem", "-out", "fullchain.pem"], cwd=folder, capture_output=True)
    site = (
        SHIPPED.read_text().replace("listen 443", f"listen 127.0.0.1:{port}").replace("/etc/ssl/ragserve", str(folder))
    )
    for shipped_port, replica_port in zip((8001, 8002), replica_ports, strict=True):
        site = site.replace(f":{shipped_port} ", f":{replica_port} ")
    scratch = " ".join(f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    log = "log_format tried '$upstream_status'; access_log tried.log tried;"
    (folder / "tried.log").write_text("")
    (folder / "nginx.conf").write_text(f"daemon off; pid nginx.pid; events {{}} http {{ {scratch} {log}\n{site} }}")
    with subprocess.Popen(["nginx", "-p", str(folder), "-c", "nginx.conf", "-e", "error.log"]) as process:
        try:
            while not (folder / "nginx.pid").exists() and process.poll() is None:
                time.sleep(0.05)
            yield port
        finally:
            process.terminate()


def connect(folder: Path, port: int) -> aiohttp.ClientSession:
    trust = ssl.create_default_context(cafile=folder / "fullchain.pem")
    trust.check_hostname = False  # The certificate is for NAME, and the connection goes to loopback.
    headers = {"Host": NAME, "Origin": f"https://{NAME}", "Authorization": f"Bearer {KEY}"}
    return aiohttp.ClientSession(
        f"https://127.0.0.1:{port}", headers=headers, connector=aiohttp.TCPConnector(ssl=trust)
    )


async def after_failed_questions(folder: Path, port: int) -> dict[str, Counter[int]]:
    """The statuses of questions that the generator fails, and of the searches right after each."""
    statuses = {"/query": Counter[int](), "/search": Counter[int]()}
    async with connect(folder, port) as session:
        for number in range(FAILURES):
            for path, counts in statuses.items():
                async with session.post(path, json={"question": question(number)}) as response:
                    counts[response.status] += 1
    return statuses
