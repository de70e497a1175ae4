family: reduction
