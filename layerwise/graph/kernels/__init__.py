"""Stand-ins for torch's operators that save less for backward, or run faster."""
