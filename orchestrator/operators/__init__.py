"""What we know of each operator: its family, valid inputs, the check that fits, and its cost.

`families` and `cost` need no torch, so the driver can use them. `catalog` loads the rules.
"""
