family: creation
