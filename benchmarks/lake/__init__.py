"""How fast a large lake is read, and whether its upkeep survives being killed."""
