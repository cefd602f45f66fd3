"""A stream's threads fetch ahead, and finish the request that they are making even once it is closed."""

import threading


def wait_for_fetching():
    """Call this before counting requests, and before their server or its settings go."""
    for thread in threading.enumerate():
        if thread.name == "cotrain-fetch":
            thread.join()
