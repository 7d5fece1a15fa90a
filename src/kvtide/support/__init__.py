"""What any part may use: errors, sizes, files and the host."""
