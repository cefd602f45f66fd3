"""A job for a pool, apart from the tests so that a worker starts without torch."""

import os
import time


def abort_on_3(context, memory, number):
    time.sleep(0.2 * (number == 0))  # so that the other jobs are queued, and follow it at once
    return os.abort() if number == 3 else number
