family: index
