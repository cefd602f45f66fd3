"""Keep credentials out of addresses, which go into logs, messages and saved recipes."""

import re

from cotrain.errors import CotrainError

_CREDENTIAL = re.compile(
    r"""://[^/:@]*:(?!\d+(/|$))[^@]*@  # a password, which may hold a slash; not a port
    | \b(https?|s3a?|gs)://[^/]*@      # a token in place of a user
    | ://.*\?[\w.-]+=                  # a signed query""",
    re.VERBOSE | re.IGNORECASE,
)


def refuse_credentials(address: str) -> None:
    if _CREDENTIAL.search(address):
        raise CotrainError(
            f"an address that starts with {address.partition('://')[0]}:// holds a password, a token or a query.",
            "Remove that. Give credentials in the environment, or in fsspec's configuration.",
        )
