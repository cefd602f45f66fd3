"""An S3 server on loopback, behind a proxy that counts and spoils requests."""

import logging
import os
from itertools import count

from scripts.benchmarks.proxy import Proxy

KEY, SECRET, TOKEN = "AKIAKEYOFTHETESTS", "secret/of+the/tests", "token-of-the-tests"


class S3:
    def __init__(self):
        import boto3
        from moto.server import ThreadedMotoServer

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
        self._server.start()
        upstream = f"http://127.0.0.1:{self._server.get_host_and_port()[1]}"
        self.proxy, self._buckets = Proxy(upstream), count()
        keys = {"aws_access_key_id": KEY, "aws_secret_access_key": SECRET}
        self.client = boto3.Session(**keys, region_name="us-east-1").client("s3", endpoint_url=upstream)

    @property
    def environment(self):
        """With these, no client looks beyond loopback."""
        return {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_SESSION_TOKEN": TOKEN,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_ENDPOINT_URL": self.proxy.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def bucket(self):
        """The address of a new one."""
        self.client.create_bucket(Bucket=(name := f"bucket{next(self._buckets)}"))
        return f"s3://{name}"

    def put(self, address, content):
        bucket, _, key = address.removeprefix("s3://").partition("/")
        self.client.put_object(Bucket=bucket, Key=key, Body=content)

    def delete(self, address):
        bucket, _, key = address.removeprefix("s3://").partition("/")
        self.client.delete_object(Bucket=bucket, Key=key)

    def upload(self, folder, address=None):
        """Returns the address of the copy, by default under the folder's name in a new bucket."""
        address = address or f"{self.bucket()}/{folder.name}"
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{address}/{path.relative_to(folder)}", path.read_bytes())
        return address

    def close(self):
        self.proxy.close()
        self._server.stop()
