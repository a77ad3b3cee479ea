"""Benchmarks and checks for those who work on bnorm. Run them from the root of a checkout."""
