"""The NumPy front end: turns a caller's arrays into a plan, and runs it."""
