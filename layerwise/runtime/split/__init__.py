"""What keeps a tensor that is split over the ranks acting as one tensor."""
