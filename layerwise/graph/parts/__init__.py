"""A model that cannot be captured whole: the largest submodules that can, and what runs eagerly around them."""
