family: pointwise
