"""What we know of each operator: its family, valid inputs, the check that fits, and its cost.

`operator` has the protocol that `aten` and `function` implement. `families` needs no torch, so the driver can use it.
"""
