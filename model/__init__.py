"""CCFormer and the models it is compared with, as torch modules."""
