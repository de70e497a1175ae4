"""A problem's integer and bool inputs: what each one is, and the edges that it is taken to."""
