family: norm
