"""Fuzzing, run by hand. See __main__.py."""
