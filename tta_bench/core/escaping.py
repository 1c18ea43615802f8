"""Escapes users' text in CSV files that a spreadsheet program will open."""


def escape_csv_formula(cell: str) -> str:
    """Prefix an apostrophe to a cell that would be evaluated as a formula, such as `=1+1`."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r")) else cell
