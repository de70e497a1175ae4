"""From named callables and operands to samples of their times."""
