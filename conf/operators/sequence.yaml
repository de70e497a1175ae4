family: sequence
