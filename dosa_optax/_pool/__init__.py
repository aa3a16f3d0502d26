"""Promotion: tiles, pages, probes, scores and the decision."""
