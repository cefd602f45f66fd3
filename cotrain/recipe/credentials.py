"""Keep credentials out of addresses, which go into logs, messages and saved recipes."""

import re

from cotrain.errors import CotrainError

_CREDENTIAL = re.compile(
    r"""(?<!github)://[^/:]*:(?!\d+(/|$)|:/)[^@]*@  # a password, which may hold a slash; not a port or a repository
    | \b(https?|s3a?|gs)://[^/]*@                   # a token in place of a user
    | ://.*\?[\w.-]+=                               # a signed query""",
    re.VERBOSE | re.IGNORECASE,
)


def refuse_credentials(address: str) -> None:
    if any(map(_CREDENTIAL.search, re.split(r"::(?=[\w+]+://)", address))):  # each link of a chain
        raise CotrainError(
            f"an address that starts with {address.partition('://')[0]}:// holds a password, a token or a query.",
            "Remove that. Give credentials in the environment, or in fsspec's configuration.",
        )
