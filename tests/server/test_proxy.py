import asyncio
import shutil
from urllib.parse import urlsplit

import pytest

from harness.proxy import FAILURES, KEY, NAME, after_failed_questions, nginx


@pytest.mark.skipif(not (shutil.which("nginx") and shutil.which("openssl")), reason="nginx or openssl is not installed")
def test_behind_the_shipped_nginx_a_failed_question_takes_no_replica_out(start, tmp_path):
    replicas = [start(api_key=KEY, allowed_hosts=NAME) for _ in range(2)]
    for replica in replicas:
        replica.parrot.fail("the other server refused")
    with nginx(tmp_path, [urlsplit(replica.url).port for replica in replicas]) as port:
        statuses = asyncio.run(after_failed_questions(tmp_path, port))
    assert statuses == {"/query": {503: FAILURES}, "/search": {200: FAILURES}}
