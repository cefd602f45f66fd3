"""obstore's clients, set up with the credentials and endpoints that the machine's other tools use."""

import os
import threading
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast
from urllib.parse import urlsplit

from obstore import exceptions
from obstore.store import AzureStore, GCSStore, S3Store

from cotrain.errors import brief
from cotrain.storage.remote import Refused

_OPTIONS: Any = {"allow_http": True, "read_timeout": "15s", "timeout": "120s"}  # http:// only if an endpoint says so
_NO_RETRIES: Any = {"max_retries": 0}  # `on_error.retry_seconds` decides
_BORROWED_S = 300.0  # botocore renews keys while they still have ten minutes
_GOOGLE_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_CONNECTION_STRING = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
}


class Client:
    """For one bucket, whose address has no path. The texts are for messages, and hold no credential."""

    credentials = "the credentials"
    endpoint = "the store"
    advice = ""

    def __init__(self, bucket: str) -> None:
        self._bucket, self._lock = bucket, threading.Lock()
        self._store: Any = None

    def store(self) -> Any:
        with self._lock:
            try:
                self._store = self._current()
            except exceptions.BaseError:
                raise Refused("the client's settings are missing or cannot be read", self.advice) from None
            return self._store

    def follow_redirect(self) -> bool:
        """Whether the bucket has turned out to be elsewhere."""
        return False

    def _current(self) -> Any:
        raise NotImplementedError


class GoogleClient(Client):
    advice = (
        "Set GOOGLE_APPLICATION_CREDENTIALS or run `gcloud auth application-default login`, for an account that may "
        "list and read the bucket; for a public one, set GOOGLE_SKIP_SIGNATURE=true"
    )

    def _current(self) -> Any:
        if self._store:
            return self._store
        make = partial(GCSStore.from_url, self._bucket, client_options=_OPTIONS, retry_config=_NO_RETRIES)
        if _is_set("GOOGLE_SKIP_SIGNATURE"):
            return make(credential_provider=cast(Any, dict))  # never called, but it keeps obstore from reading a login
        try:
            return make()
        except exceptions.BaseError:  # obstore reads neither federated nor impersonated logins
            return make(credential_provider=self._google_auth())

    def _google_auth(self) -> Any:
        try:
            from google.auth import default
            from google.auth.exceptions import GoogleAuthError
            from obstore.auth.google import GoogleCredentialProvider
        except ImportError:
            raise Refused("this kind of login needs google-auth", 'Run `pip install "cotrain[gcs]"`') from None
        try:
            return GoogleCredentialProvider(default(scopes=[_GOOGLE_SCOPE])[0])
        except (GoogleAuthError, ValueError) as error:
            raise Refused(f"the login cannot be used: {type(error).__name__}", self.advice) from None


class AzureClient(Client):
    advice = (
        "Set AZURE_STORAGE_CONNECTION_STRING, or AZURE_STORAGE_ACCOUNT_NAME with AZURE_STORAGE_ACCOUNT_KEY or "
        "AZURE_STORAGE_SAS_TOKEN, for an account that may list and read the container"
    )

    def _current(self) -> Any:
        if self._store:
            return self._store
        pairs = (part.partition("=") for part in os.environ.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
        config: Any = {ours: value for key, _, value in pairs if (ours := _CONNECTION_STRING.get(key.strip().lower()))}
        if "endpoint" in config:  # a string for a shared access signature names no account, and obstore wants one
            config.setdefault("account_name", (urlsplit(config["endpoint"]).hostname or "").partition(".")[0])
        return AzureStore.from_url(self._bucket, config=config, client_options=_OPTIONS, retry_config=_NO_RETRIES)


class S3Client(Client):
    """botocore finds the settings and renews the credentials, so profiles, roles and SSO work as in the AWS CLI."""

    advice = (
        "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or AWS_PROFILE: "
        "they must not have expired, and must be allowed to list and read the bucket. "
        "For a public one, set AWS_SKIP_SIGNATURE=true"
    )

    def __init__(self, bucket: str) -> None:
        super().__init__(bucket)
        self._name = bucket.partition("://")[2]
        self._session: Any = None
        self._source: Any = None  # of the credentials; None if there are none, which a public bucket allows
        self._has_looked = False  # for that source
        self._keys: Any = None
        self.borrowed: tuple[float, Any] | None = None  # until when they hold, and keys
        self._region: str | None = None  # where the store has said that the bucket is

    def follow_redirect(self) -> bool:
        from botocore import UNSIGNED
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError, ClientError

        once = Config(retries={"total_max_attempts": 1}, signature_version=None if self._keys else UNSIGNED)
        with self._lock, suppress(BotoCoreError):
            try:
                answer = self._session.create_client("s3", config=once).head_bucket(Bucket=self._name)
            except ClientError as error:
                answer = error.response
            if region := answer["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region"):
                self._region, self._store = region, None
        return bool(self._region)

    def _current(self) -> Any:
        import botocore.session
        from botocore import exceptions as errors

        try:
            self._session = self._session or botocore.session.get_session()
            keys = self._latest_keys()
            if self._store is not None and keys == self._keys:
                return self._store
            if keys and not all(part.isascii() and part.isprintable() for part in keys[:3] if part):
                raise Refused("a credential holds a line break or another stray character", "Remove that")
            store, self._keys = self._signing_with(keys), keys
            return store
        except Refused:
            raise
        except (errors.ProfileNotFound, errors.PartialCredentialsError, errors.SSOError) as error:
            raise Refused(brief(error).rstrip("."), self.advice) from None
        except (errors.BotoCoreError, errors.ClientError, OSError, ValueError, RuntimeError) as error:
            # Its text may quote what a credential program printed.
            advice = "Check the profile, AWS_CA_BUNDLE, and that an endpoint starts with http:// or https://"
            raise Refused(f"the AWS settings cannot be used: {type(error).__name__}", advice) from None

    def _latest_keys(self) -> Any:
        """Those that the training process has just lent, or else this process's own."""
        if self.borrowed and time.monotonic() < self.borrowed[0]:
            return self.borrowed[1]
        if not (self._has_looked or _is_set("AWS_SKIP_SIGNATURE")):
            self._source, self._has_looked = self._session.get_credentials(), True
        return self._source and self._source.get_frozen_credentials()

    def _signing_with(self, keys: Any) -> Any:
        from botocore import UNSIGNED
        from botocore.config import Config

        region = self._region or os.environ.get("AWS_REGION") or None  # which the CLI reads, and botocore does not
        meta = self._session.create_client("s3", region, config=Config(signature_version=UNSIGNED)).meta
        url = urlsplit(meta.endpoint_url)
        self.endpoint = url.netloc.rpartition("@")[2]
        self.credentials = (
            f"the credentials from {getattr(self._source, 'method', 'the run')}"
            if keys
            else "a request with no credentials"
        )
        is_virtual = (meta.config.s3 or {}).get("addressing_style") == "virtual"
        config: Any = {
            "endpoint": url._replace(netloc=f"{self._name}.{url.netloc}" if is_virtual else url.netloc).geturl(),
            "virtual_hosted_style_request": is_virtual,
            "region": "us-east-1" if meta.region_name == "aws-global" else meta.region_name,
            "skip_signature": not keys,
        }
        own = {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key} if keys else {}
        config |= own | ({"session_token": keys.token} if keys and keys.token else {})
        bundle = self._session.get_config_variable("ca_bundle")
        options = _OPTIONS | ({"root_certificate": Path(bundle).read_bytes()} if bundle else {})
        settings: Any = {"config": config, "client_options": options, "retry_config": _NO_RETRIES}
        if keys and not keys.token and "AWS_SESSION_TOKEN" in os.environ:  # obstore would send it with these keys
            settings["credential_provider"] = lambda: own | {"token": None, "expires_at": None}
        return S3Store(self._name, **settings)


_KINDS = {"s3": S3Client, "s3a": S3Client, "gs": GoogleClient}
_clients: dict[str, Client] = {}


def client_of(bucket: str) -> Client:
    return _clients.get(bucket) or _clients.setdefault(bucket, _KINDS.get(bucket.split(":")[0], AzureClient)(bucket))


def lend_keys(addresses: Iterable[str]) -> dict[str, Any]:
    """By S3 bucket, this process's keys, so that a thousand workers do not each ask AWS for a session."""
    lent = {}
    for bucket in {"/".join(address.split("/")[:3]) for address in addresses}:
        client = client_of(bucket)
        with suppress(Refused):  # each worker then finds out why for itself
            if isinstance(client, S3Client) and client.store() is not None:
                lent[bucket] = client._keys
    return lent


def borrow_keys(lent: Mapping[str, Any]) -> None:
    for bucket, keys in lent.items():
        cast(S3Client, client_of(bucket)).borrowed = time.monotonic() + _BORROWED_S, keys


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("true", "1")


def forget_client(bucket: str) -> None:
    """So that the next request reads the settings again."""
    _clients.pop(bucket, None)
