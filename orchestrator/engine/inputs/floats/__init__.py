"""A problem's float inputs: the domains that they keep to, and the special values that they get."""
