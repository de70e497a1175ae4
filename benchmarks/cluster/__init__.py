"""How a sweep scales and survives faults, and whether the documented cluster setups work."""
