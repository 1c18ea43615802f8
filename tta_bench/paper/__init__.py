"""Everything specific to the FunOTTA paper's results."""
