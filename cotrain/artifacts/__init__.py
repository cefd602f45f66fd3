"""What users store, with its versions and migrations. Nothing here opens a dataset."""
