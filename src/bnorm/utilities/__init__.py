"""Helpers that know nothing of batch normalization: the operating system, caches, files, text."""
