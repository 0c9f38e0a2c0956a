"""From text files to token arrays: tokenisers, the vocabulary and named data sets."""
