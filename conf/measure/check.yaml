# Verdicts only.
timing: false
