"""Where weights come from: the hub, and a module for each file format."""
