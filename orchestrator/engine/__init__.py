"""Makes a case's inputs, checks the candidate and times it. Nothing here knows Ray or the lake."""
