# A first look: few samples.
precision_pct: 5.0
min_samples: 3
max_samples: 12
budget_ms: 2.0
