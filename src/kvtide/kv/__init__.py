"""Which block holds what. Everything here handles integers and bytes only."""
