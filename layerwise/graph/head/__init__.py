"""A large linear head and its cross-entropy as one operator, which works through the rows in chunks."""
