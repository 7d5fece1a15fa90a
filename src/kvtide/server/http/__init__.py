"""What every request passes through: guards, its body, and errors."""
