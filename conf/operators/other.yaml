# Operators in no other family, custom ones included.
family: other
