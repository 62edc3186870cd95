"""moto's S3 server, behind a proxy that counts requests and spoils some."""

import itertools
import os
import subprocess
import sys
import time
import urllib.request

import pytest
from helpers import contents

from benchmarks.proxy import Proxy, client_environment, free_port
from tokenloom.storage import files, retries

NUMBERS = itertools.count()
PAGE = 50  # keys in a page of moto's listings


@pytest.fixture(scope="module")
def server():
    import boto3

    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with Proxy(port) as proxy, pytest.MonkeyPatch.context() as patch:
        for name, value in client_environment(proxy.port).items():
            patch.setenv(name, value)
        patch.setattr(retries, "RETRY_DELAYS", (0,) * len(retries.RETRY_DELAYS))
        patch.setattr(retries, "OUTAGE_SECONDS", 0)
        files._remote.cache_clear()
        process = subprocess.Popen(command, env=os.environ | {"MOTO_S3_DEFAULT_MAX_KEYS": str(PAGE)}, **quiet)
        try:
            while process.poll() is None:
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}").close()
                    break
                except OSError:
                    time.sleep(0.1)
            yield proxy, boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}")
        finally:
            process.kill()
            process.wait()
            files._remote.cache_clear()


class Bucket:
    """Filled and read by boto3, past the proxy."""

    page_size = PAGE

    def __init__(self, client):
        self.client, self.name = client, f"bucket-{next(NUMBERS)}"
        self.url = f"s3://{self.name}"
        client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def upload(self, folder, prefix):
        for name, data in contents(folder).items():
            self.put(f"{prefix}/{name}", data)
        return f"{self.url}/{prefix}"

    def contents(self, prefix):
        listing = self.client.list_objects_v2(Bucket=self.name, Prefix=f"{prefix}/", Delimiter="/", MaxKeys=1000)
        bodies = {
            each["Key"]: self.client.get_object(Bucket=self.name, Key=each["Key"])["Body"]
            for each in listing["Contents"]
        }
        return {key.removeprefix(f"{prefix}/"): body.read() for key, body in bodies.items()}


@pytest.fixture
def bucket(server):
    return Bucket(server[1])


@pytest.fixture
def proxy(server):
    proxy = server[0]
    proxy.requests.clear()
    yield proxy
    proxy.fault, proxy.delay, proxy.expired_token = lambda request: None, 0, None
