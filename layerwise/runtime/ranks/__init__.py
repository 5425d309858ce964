"""The ranks of a job: how they join, agree and exchange tensors."""
