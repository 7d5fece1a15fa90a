"""What a snapshot consists of, where one is taken, and what it is worth."""
