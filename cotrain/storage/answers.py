"""Put obstore's errors in cotrain's own words. Its own quote signed addresses, and the store's echo of a key."""

import errno
import re

from obstore import exceptions

from cotrain.storage.clients import Client
from cotrain.storage.remote import Refused
from cotrain.storage.retrying import Failure

_WITHOUT_ANSWER = {
    "connection refused": "refuses connections",
    "dns error": "has no address",
    "certificate": "has a certificate that is not trusted",
    "timed out": "does not answer in time",
    "timedout": "does not answer in time",
}
_OTHER_REGION = ("AuthorizationHeaderMalformed", "IllegalLocationConstraintException")
_PASSING = ("RequestTimeout", "IncompleteBody", "SlowDown")  # although their status is 400


class Outdated(Exception):
    """The object is not the one that was listed."""


def failure(error: Exception, client: Client, *, is_about_a_file: bool) -> Exception:
    text = re.sub(r'https?://\S+|(path|uri|location): (Some\(\s*)?".*', "", str(error))  # a name may hold any word
    status = next(iter(re.findall(r"status code: (\d{3})", text)), "")
    code = next(iter(re.findall(r"<Code>(\w+)</Code>", text)), "")
    answer = " ".join(filter(None, (status, code)))
    if "token request" in text.lower():
        return Refused(f"no access token could be had{answer and ': '}{answer}", client.advice)
    if isinstance(error, FileNotFoundError) or status == "404":
        if is_about_a_file:
            return FileNotFoundError(errno.ENOENT, "no such file")
        return Refused(f"{client.endpoint} has no such bucket", "Check the address and the endpoint")
    if isinstance(error, exceptions.InvalidPathError) or "illegal character" in text or "empty path segment" in text:
        return Refused("an object's name has `//`, `..` or a control character in it", "Rename or remove that object")
    if status == "416":
        return Outdated()
    if "redirect" in text.lower() or code in _OTHER_REGION:
        kind = Failure if client.follow_redirect() else Refused
        return kind("the bucket is in another region", "Set AWS_REGION to the bucket's")
    if status in ("400", "401", "403") and code not in _PASSING:
        return Refused(f"{client.endpoint} refused {client.credentials}: {answer}", client.advice)
    if answer:
        return Failure(f"{client.endpoint} answered {answer}", "Check the store, and its limit on requests")
    how = next((how for sign, how in _WITHOUT_ANSWER.items() if sign in text.lower()), "broke off the connection")
    return Failure(f"{client.endpoint} {how}", "Check the endpoint and the network")
