"""Classification tasks: the mapping between labels, logits, probabilities and metrics."""
