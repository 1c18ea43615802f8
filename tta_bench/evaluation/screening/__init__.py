"""Compares unlabeled images with a model's source images. benchmarks/site_report.py measures the error rates."""
