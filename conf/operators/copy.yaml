family: copy
