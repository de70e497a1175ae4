# Figures to publish, at about ten times the sampling time.
precision_pct: 0.3
min_samples: 30
max_samples: 400
budget_ms: 100.0
