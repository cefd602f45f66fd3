"""obstore's clients, set up with the credentials and endpoints that the machine's other tools use."""

import os
from datetime import timedelta
from typing import Any

from obstore.store import S3Store, from_url

_SETTINGS: dict[str, Any] = {
    "client_options": {"allow_http": True},  # only where the user's endpoint says http://
    "retry_config": {"max_retries": 0, "retry_timeout": timedelta(0)},  # `on_error.retry_seconds` decides
}


class Client:
    """For Google and Azure, whose variables and files obstore reads itself."""

    credentials = "the credentials"  # for messages
    advice = "Check that they are set, have not expired, and may list and read the bucket"

    def __init__(self, bucket: str) -> None:
        self._bucket = bucket
        self._store: Any = None

    def store(self) -> Any:
        if self._store is None:
            self._store = from_url(self._bucket, **_SETTINGS)
        return self._store


class S3Client(Client):
    """botocore finds the credentials and renews them, so that profiles, roles and SSO work as in the AWS CLI."""

    def store(self) -> Any:
        import botocore.session

        if self._store is None:
            session = botocore.session.get_session()
            keys = session.get_credentials().get_frozen_credentials()
            meta = session.create_client("s3").meta
            self._store = S3Store(
                self._bucket.partition("://")[2],
                endpoint=meta.endpoint_url,
                region=meta.region_name,
                access_key_id=keys.access_key,
                secret_access_key=keys.secret_key,
                **_SETTINGS,
            )
        return self._store


_clients: dict[str, Client] = {}


def client_of(bucket: str) -> Client:
    """`bucket` is an address with no path."""
    return _clients.setdefault(bucket, (S3Client if bucket.startswith("s3") else Client)(bucket))


def forget_client(bucket: str) -> None:
    _clients.pop(bucket, None)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clients.clear)
