"""Prediction: the best words, samples and ranks. `methods` chooses how a head finds them."""
