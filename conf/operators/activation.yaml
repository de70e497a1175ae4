family: activation
