"""What the server reports of itself."""
