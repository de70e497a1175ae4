"""How each family's inputs are drawn and its outputs judged. `catalog` loads them all."""
