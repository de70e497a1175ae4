"""From an operator, a candidate and operands to a verdict."""
