"""One call of a norm: `functional` picks its road, which is `eager`, `library` or `standard`."""
