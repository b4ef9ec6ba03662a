"""Speed, as ratios measured side by side. Run ``python -m benchmarks``."""
