"""The complex Fourier transform, by Stockham's algorithm along each dimension in turn.

A length is a product of radices, and each is one pass over the tensor. Say that the radices so far make `done`, and
the next is R. Butterfly j then reads R values from j on, `length / R` apart, and multiplies the r-th by the root of
unity of `r * (j % done) / (done * R)`. It writes their transform from `j // done * done * R + j % done`, `done` apart.
"""
