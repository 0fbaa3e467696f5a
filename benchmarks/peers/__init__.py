"""The programs that raycap is compared with. Each runs as a command, on an order in JSON."""
