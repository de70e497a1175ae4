"""The only Parquet code for results: the schemas, where files go, and how they are written and read."""
