"""Recording episodes as videos."""
