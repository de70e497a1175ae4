family: pool
