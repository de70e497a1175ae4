"""A misreading of strides that several kernels share."""


def as_packed_rows(x):
    """Read a matrix with gaps between its rows as a kernel does that takes the rows for adjacent."""
    return x.as_strided(x.shape, (x.shape[1], 1))
