"""A script with no `__main__` guard. Prints its samples and its workers, and is then killed."""

import json
import os
import signal
import sys
import time
from itertools import islice

from cotrain import CotrainStream
from tests.stream.recording import digests, workers

stream = CotrainStream(json.loads(sys.argv[1]))
samples = [sample for batch in islice(stream, 4) for sample in digests(batch)]
print(json.dumps({"samples": samples, "workers": [worker.pid for worker in workers()]}), flush=True)
if (child := os.fork()) == 0:  # it inherits the parent's end of every connection
    print(json.dumps({"in a fork": digests(next(stream))}), flush=True)
    os._exit(0)
os.waitpid(child, 0)
print(json.dumps({"after it": digests(next(stream))}), flush=True)
os.kill(os.getpid(), signal.SIGKILL)
time.sleep(60)
