"""From packets and encoded pictures to frames. Nothing here knows a dataset."""
