"""Next-item recommendation: a user's history is a sentence, and the catalogue its vocabulary."""
