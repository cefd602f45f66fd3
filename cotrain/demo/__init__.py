"""The demo: small rendered datasets, mixed and trained on."""
