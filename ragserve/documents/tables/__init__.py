"""One model of a table for every format: where it starts, its title, header and sections, and its passages."""
