"""Whether the nightly job finds regressions without false alarms."""
