"""SQL over the lake, through DuckDB."""
