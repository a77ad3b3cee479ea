"""The GPU back end: what its machine code holds, and the check for a real GPU."""
