"""The command line, one file a command. Commands import what they run on when called, so that --help is quick."""
