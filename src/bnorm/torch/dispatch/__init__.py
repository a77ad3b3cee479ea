"""Running one call of a norm. `functional` hands it to `eager`, `library` or `standard`."""
