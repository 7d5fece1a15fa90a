"""Windows and recurrent state cannot be cut back, so a sequence that has them resumes only where they were kept."""
