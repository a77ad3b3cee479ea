"""The layers, other libraries' norms, and how one module is converted and reverted."""
