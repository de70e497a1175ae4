family: matmul
