"""One case in, one measurement out. Knows nothing of Ray or the lake."""
