"""From a case to its operands: their layout in memory, the guards around them, and the values of each round."""
