"""One case in this process: finding it, surviving its crash, and writing a script that reproduces it."""
