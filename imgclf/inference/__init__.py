"""Logits, predictions, saliency maps and exports of a trained classifier."""
