"""Mixed traffic against `nereid serve` while its parts are killed: `make soak`."""
