"""The command line: options in, one job called, results out. Only this package prints."""
