"""What batch normalization is: its arithmetic, its checks and its layouts. Nothing here runs it."""
