"""Results as JSON, Markdown, JUnit XML and HTML."""
