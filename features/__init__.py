"""Ids, events, histories, counters and the encoder that training and serving share."""
