"""One model of a table for every format: where it starts, and its title, header and sections."""
