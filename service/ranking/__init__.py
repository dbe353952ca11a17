"""The request pipeline and its scheduler."""
