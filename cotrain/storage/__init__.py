"""Where a dataset's bytes are. The one layer that tells an outage from bad data."""
