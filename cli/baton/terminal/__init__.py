"""What commands show: progress, tables, warnings and JSON."""
