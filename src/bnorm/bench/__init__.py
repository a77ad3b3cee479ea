"""The benchmark: what is measured (`cases`), of whom (`contenders`), how, and how it is shown."""
