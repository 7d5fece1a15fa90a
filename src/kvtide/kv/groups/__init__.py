"""One module for each kind of state that a sequence keeps."""
