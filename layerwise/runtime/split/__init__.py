"""A tensor that is split over the ranks, and acts as the whole would."""
