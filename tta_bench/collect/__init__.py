"""Records to scores, statistics and reports. Nothing here imports torch.

results (records) → scores (a DataFrame) → selection → aggregation and significance → tables → report
"""
