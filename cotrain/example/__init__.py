"""A small model and its training run, written against the public interface, to copy."""
