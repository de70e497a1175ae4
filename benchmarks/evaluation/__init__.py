"""How many generated solutions are judged an hour, how soon, and whether any can cheat."""
