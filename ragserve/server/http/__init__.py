"""What every request passes through: keys, admission, limits, bodies and errors."""
