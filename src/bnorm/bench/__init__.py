"""`bnorm bench`: one layer beside its peers, with the timer, processes and tables that it uses."""
