# Other dtypes, sizes and layouts of the sample's operators, or of those in suite.path.
name: edge
