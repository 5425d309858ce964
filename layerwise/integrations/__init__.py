"""Other libraries' trainers. Each module here imports its library, and nothing else imports these."""
