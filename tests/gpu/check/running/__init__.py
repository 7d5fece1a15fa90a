"""What runs, in which order and in which process, and the file that records it."""
