"""Before a GPU serves: every kernel that a request could need is compiled, and checked against `portable/`."""
