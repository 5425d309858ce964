"""What eager code needs of the other ranks: whole parameters for each use, and the mean of its gradients."""
