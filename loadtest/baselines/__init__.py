"""The off-the-shelf servers that ccformer is compared with."""
