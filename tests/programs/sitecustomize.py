"""Every Python that a test starts runs this. Importing torch makes a million objects, and no garbage."""

import gc

gc.set_threshold(200_000, 50, 100)
