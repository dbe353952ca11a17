"""The models that CCFormer is compared with."""
