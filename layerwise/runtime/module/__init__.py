"""The parallel module: it routes each call to a program or to the plain model, and keeps DDP's rules around it."""
