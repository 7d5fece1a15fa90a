"""Where blocks lie, on the device and beside it, and the order of the copies between those places."""
