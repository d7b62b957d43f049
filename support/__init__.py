"""Values that every layer shares: errors, index expressions, dtypes, layouts and targets."""
