# Rows of your own.
name: file
path: ???
