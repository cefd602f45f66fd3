"""`cotrain init`: a first embodiment recipe for a dataset."""
